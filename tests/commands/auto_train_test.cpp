// Tests nnunet_run's defaults, the time and memory budgets, and that outputs do not leak training data.
#include "commands/trained_model_fixture.h"
#include "evaluate/postprocess.h"

namespace nnunet {
namespace {

using testing::HasSubstr;

class AutoTrain : public Shell {
 protected:
  void SetUp() override {
    write_file(directory / "narrow.yaml", "base_features: 8\n3d: {max_features: 16}\n");
  }

  static std::string make_command(const std::string& dataset) {
    return "nnunet_run " + dataset +
           " -o job -pl narrow.yaml --set seed=0 epochs=1 iterations=2 val_iterations=1 ";
  }
};

TEST_F(AutoTrain, ReplacingModelSymlinkRequiresOverwrite) {
  write_phantom_dataset(directory / "set", {.case_count = 5, .shape = {8, 16, 16}});
  ASSERT_COMMAND_SUCCEEDS(make_command("set"));
  const fs::path original_target = fs::read_symlink(directory / "job/model");
  for (const char* flags : {"", "--c"}) {
    EXPECT_COMMAND_FAILS(make_command("set") + "-tr nnUNetTrainerNoDA " + flags, "--overwrite replaces it");
    EXPECT_EQ(fs::read_symlink(directory / "job/model"), original_target);
  }
  ASSERT_COMMAND_SUCCEEDS(make_command("set") + "-tr nnUNetTrainerNoDA --overwrite");
  EXPECT_NE(fs::read_symlink(directory / "job/model"), original_target);
}

TEST_F(AutoTrain, OutputDirectoryIsReusableAfterFailedIntegrityCheck) {
  write_phantom_dataset(directory / "broken", {.case_count = 5, .shape = {8, 16, 16}});
  write_phantom_dataset(directory / "repaired", {.case_count = 4, .shape = {8, 16, 16}});
  fs::remove(directory / "broken/labelsTr/phantom_000.nii.gz");
  EXPECT_COMMAND_FAILS(make_command("broken"), "has no file in labelsTr");
  ASSERT_COMMAND_SUCCEEDS(make_command("repaired"));
  // With fold "all" there is no held-out case to choose postprocessing by.
  const LabelScheme labels = DatasetDescription::read(directory / "job/model/dataset.json").labels;
  EXPECT_THAT(read_postprocessing(directory / "job/model" / kDefaultPostprocessingFile, labels),
              testing::IsEmpty());
}

TEST_F(AutoTrain, DefaultPostprocessingPreservesGroundTruthLesions) {
  const Grid grid{.shape = {1, 1, 40}};
  for (const bool is_multifocal : {false, true}) {
    Mask mask(1, grid.shape, 0);
    std::fill_n(&mask.values[0], 10, 1);
    std::fill_n(&mask.values[10], 10, 2);
    std::fill_n(&mask.values[25], 1, 1);  // a one-voxel component
    std::fill_n(&mask.values[30], is_multifocal ? 4 : 0, 2);
    write_mask(directory / fmt::format("truth/{}.nii", is_multifocal), mask, {grid});
  }
  const Postprocessing retained_steps = keep_steps_that_preserve_truth(
      {}, {}, directory / "truth", {{{.labels = {1, 2}}, true}, {{.labels = {1}}}, {{.labels = {2}}}});
  ASSERT_EQ(retained_steps.size(), 1);
  EXPECT_THAT(retained_steps[0].target.labels, testing::ElementsAre(1));
}

TEST_F(AutoTrain, RejectsInsufficientTimeBudgetBeforeTraining) {
  write_phantom_dataset(directory / "set", {.case_count = 5, .shape = {8, 16, 16}});
  EXPECT_COMMAND_FAILS(make_command("set") + "--time 0.05s", "The least budget that would do is ");
  EXPECT_THAT(output, testing::Not(HasSubstr("Epoch 0")));
}

using MemoryBudget = TrainedModelFixture;

TEST_F(MemoryBudget, ChecksFinalValidationMemoryBeforeTraining) {
  prepare_phantoms(directory.get_workspace(),
                   {.case_count = 5, .shape = {1, 64, 64}, .relative_variation = 0});
  const fs::path file =
      directory.get_workspace().preprocessed_directory / kPhantomDatasetName / "nnUNetPlans.json";
  Json plans = read_json(file);
  plans["configurations"]["2d"]["spacing"] = {0.04, 0.04};
  write_json(file, plans);
  ASSERT_COMMAND_SUCCEEDS("nnunet_preprocess -d 1 -c 2d");
  EXPECT_COMMAND_FAILS("nnunet_train 1 2d 0 --memory 100M", "The final validation of phantom_");
  EXPECT_THAT(output, testing::Not(HasSubstr("Epoch 0")));
}

TEST_F(MemoryBudget, ChecksMemoryOfAllFoldsBeforeLoading) {
  train_model();
  // Loading this empty checkpoint would give a different error, so the memory check must precede loading.
  write_file(model_directory / "fold_1/checkpoint_final.pth", "");
  EXPECT_COMMAND_FAILS("nnunet_predict -m model -i nnUNet_raw/*/imagesTs -o out --memory 1M",
                       "The model (fold count 2) needs about");
}

using Privacy = TrainedModelFixture;

TEST_F(Privacy, CheckpointsAndPredictionsOmitTrainingCaseNames) {
  write_phantom_dataset(directory / "secret_site",
                        {.case_count = 5, .test_case_count = 1, .shape = {8, 16, 16}});
  Json dataset = read_json(directory / "secret_site/dataset.json");
  for (int i = 0; i < 5; ++i) {
    dataset["dataset"][fmt::format("secret_{}", i)] = {
        {"images", {(directory / fmt::format("secret_site/imagesTr/phantom_00{}_0000.nii.gz", i)).string()}},
        {"label", (directory / fmt::format("secret_site/labelsTr/phantom_00{}.nii.gz", i)).string()}};
  }
  dataset["excluded"] = {"secret_9"};
  write_json(raw_directory / "dataset.json", dataset);
  const std::string train_command = "nnunet_train 1 3d_fullres 0 --iterations 1 --val_iterations 1 ";
  ASSERT_COMMAND_SUCCEEDS("nnunet_plan_and_preprocess -d 1 -c 3d_fullres && " + train_command +
                          "--epochs 1 --set 'data.weights={secret_1: 3}' && " + train_command +
                          "--epochs 2 --c");
  model_directory = directory.get_workspace().results_directory / kPhantomDatasetName /
                    ModelName{"3d_fullres"}.get_directory_name();
  EXPECT_EQ(read_json(model_directory / "fold_0/recipe.json")["data"]["weights"]["secret_1"], 3);
  ASSERT_COMMAND_SUCCEEDS(
      "nnunet_predict -d 1 -c 3d_fullres -i secret_site/imagesTs -o out --save_probabilities && "
      "nnunet_ensemble -i out out -o mean");
  EXPECT_EQ(run_command("grep -rl secret out mean nnUNet_results/*/*/*.json nnUNet_results/*/*/*/*.pth"), 1)
      << output;
}

TEST_F(Privacy, TensorBoardIncludesScansOnlyIfEnabled) {
  prepare_phantoms(directory.get_workspace(), {.case_count = 5});
  const auto count_colors = [&](const std::string& flags) {
    EXPECT_EQ(
        run_command("nnunet_train 1 3d_fullres 0 --overwrite --epochs 1 --iterations 1 --val_iterations 1 " +
                    flags + " && cat nnUNet_results/*/*/fold_0/tensorboard/* >events"),
        0)
        << output;
    const std::string events(as_string_view(read_file(directory / "events")));
    write_file(directory / "picture.png", events.substr(events.find("\x89PNG")));
    const Image logged_image =
        read_scan({}, ImageReader::from_name("NaturalImage2DIO"), std::array{directory / "picture.png"}, 3)
            .image;
    return std::set(std::from_range, logged_image.get_channel(0)).size();
  };
  EXPECT_LE(count_colors(""), 3);
  EXPECT_GT(count_colors("--set tensorboard_scans=true"), 20);
}

}  // namespace
}  // namespace nnunet
