// Tests backward compatibility with the models, checkpoints and preprocessed data that version 0.1.0 wrote.
#include "commands/shell.h"
#include "models/checkpoint.h"

namespace nnunet {
namespace {

class ReleasedArtifacts : public Shell {
 protected:
  void SetUp() override {
    const fs::path sample_directory = get_test_data_directory() / "released/0.1.0";
    if (!fs::exists(sample_directory)) GTEST_SKIP() << "no test data in " << sample_directory;
    ASSERT_COMMAND_SUCCEEDS(fmt::format("cp -r '{}'/. . && chmod -R u+w .", sample_directory.string()));
  }

  fs::path model_directory =
      directory.get_workspace().results_directory / kPhantomDatasetName / "custom__nnUNetPlans__3d_tiny";
};

TEST_F(ReleasedArtifacts, ModelReproducesStoredMask) {
  for (const char* source : {"model.zip", "nnUNet_results/*/*/fold_0"}) {
    ASSERT_COMMAND_SUCCEEDS(fmt::format("nnunet_predict -m {} -i scan.nii.gz -o new.nii.gz", source));
    EXPECT_EQ(read_mask_file(directory / "new.nii.gz"), read_mask_file(directory / "mask.nii.gz")) << source;
  }
}

TEST_F(ReleasedArtifacts, StoppedFoldResumesAndFinishedFoldValidates) {
  const Bytes plans = read_file(model_directory / "plans.json"),
              splits = read_file(directory.get_workspace().preprocessed_directory / kPhantomDatasetName /
                                 "splits_final.json");
  const CheckpointMetadata stopped_metadata =
      CheckpointFile(model_directory / "fold_1/checkpoint_latest.pth").get_metadata();
  ASSERT_COMMAND_SUCCEEDS("nnunet_train 3d_tiny 1 1 -tr custom.yaml --c");
  EXPECT_THAT(output, testing::HasSubstr(fmt::format("Resuming at epoch {}, step {}", stopped_metadata.epoch,
                                                     stopped_metadata.extras["iteration"].get<int>())));
  const CheckpointMetadata finished_metadata =
      CheckpointFile(model_directory / "fold_1/checkpoint_final.pth").get_metadata();
  EXPECT_EQ(finished_metadata.epoch, stopped_metadata.extras["recipe"]["epochs"]);
  EXPECT_EQ(finished_metadata.logging["train_losses"][0], stopped_metadata.logging["train_losses"][0]);
  ASSERT_COMMAND_SUCCEEDS("nnunet_train 3d_tiny 1 0 -tr custom.yaml --val");
  for (const char* fold : {"fold_0", "fold_1"})
    EXPECT_GT(read_json(model_directory / fold / "validation/summary.json")["foreground_mean"]["Dice"], 0.5)
        << fold;
  EXPECT_EQ(read_file(model_directory / "plans.json"), plans);
  EXPECT_EQ(
      read_file(directory.get_workspace().preprocessed_directory / kPhantomDatasetName / "splits_final.json"),
      splits);
}

}  // namespace
}  // namespace nnunet
