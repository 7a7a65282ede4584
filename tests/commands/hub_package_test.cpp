// Tests nnunet_hub package.
#include "commands/shell.h"
#include "dataset/cases.h"
#include "dataset/splits.h"
#include "helpers/untrained_model.h"

namespace nnunet {
namespace {

using testing::HasSubstr;

class HubPackage : public Shell {
 protected:
  // Each fold's predictions are the ground truth.
  void write_cross_validation() {
    const fs::path preprocessed_directory =
        directory.get_workspace().preprocessed_directory / kPhantomDatasetName;
    std::vector<Split> splits;
    for (const auto& [name, file] : find_masks(preprocessed_directory / "gt_segmentations")) {
      const int fold = static_cast<int>(splits.size());
      splits.push_back({{"other"}, {name}});
      case_name = name;
      model.write_fold(fold, fold);
      const fs::path validation_directory = model.get_directory() / fmt::format("fold_{}/validation", fold);
      copy_file_atomically(file, validation_directory / file.filename());
      ASSERT_COMMAND_SUCCEEDS(
          fmt::format("nnunet_evaluate_folder '{0}/gt_segmentations' '{1}' -djfile '{0}/dataset.json' -pfile "
                      "'{0}/nnUNetPlans.json' --chill",
                      preprocessed_directory.string(), validation_directory.string()));
    }
    write_splits(preprocessed_directory / "splits_final.json", splits);
  }

  void answer_templates(const std::string& options, const char* share_predictions = "false") {
    EXPECT_COMMAND_FAILS(command + options, "dataset.yaml: short_name is still TODO");
    ASSERT_COMMAND_SUCCEEDS(
        fmt::format("sed -i 's/^share_predictions: TODO/share_predictions: {}/; s/\\(\"0\": \\)TODO/\\1CT/; "
                    "s/: TODO/: text/; "
                    "s/^description: text/description: <script>/' hub/*.yaml",
                    share_predictions));
  }

  UntrainedModel model{directory.get_workspace()};
  std::string command = fmt::format("nnunet_hub package -d {} -o hub", kPhantomDatasetName), case_name;
  fs::path packaged_directory = directory / "hub" / kPhantomDatasetName / model.get_directory().filename();
};

TEST_F(HubPackage, FoldAllKeepsWeights) {
  const Buffer<float> weights = model.write_fold(0, 1);
  EXPECT_COMMAND_FAILS(command + " --fold-all-only", "has no model with a trained fold all");
  fs::rename(model.get_directory() / "fold_0", model.get_directory() / "fold_all");
  answer_templates(" --fold-all-only");
  ASSERT_COMMAND_SUCCEEDS(command + " --fold-all-only && " + command + " --fold-all-only");
  const TrainedModel packaged_model = TrainedModel::open({packaged_directory});
  EXPECT_EQ(packaged_model.checkpoints.at(0).filename(), "checkpoint_final.safetensors");
  EXPECT_TRUE(packaged_model.load_weights(0) == weights);
  const Json info = read_json(directory / "hub/model_info.json");
  EXPECT_EQ(info["default_variant"], model.get_directory().filename().string());
  EXPECT_EQ(info["cross_validation"], false);
  EXPECT_THAT(std::string(as_string_view(read_file(directory / "hub/README.md"))),
              testing::Not(HasSubstr("| <script>")));

  ASSERT_COMMAND_SUCCEEDS("echo edited >> hub/README.md");
  EXPECT_COMMAND_FAILS(command + " --fold-all-only", "--overwrite");
}

TEST_F(HubPackage, PublicCrossValidationIncludesCasesButNoPaths) {
  write_cross_validation();
  answer_templates("");
  ASSERT_COMMAND_SUCCEEDS(command + " && ! grep -r nnUNet_results hub");
  EXPECT_EQ(read_json(directory / "hub/model_info.json")["variants"].front()["cv_dice"], 1);
  EXPECT_THAT(
      read_json(packaged_directory / "crossval_results_folds_0_1_2_3_4/summary.json")["metric_per_case"],
      testing::SizeIs(5));
  EXPECT_TRUE(find_masks(packaged_directory / "fold_4/validation").contains(case_name));

  EXPECT_COMMAND_FAILS(command + " --private-data", "private_data must be true");
  ASSERT_COMMAND_SUCCEEDS(
      "sed -i 's/^private_data: false/private_data: true\\ndata_permission: text\\nshare_predictions: "
      "false/' hub/dataset.yaml");
  EXPECT_COMMAND_FAILS(command, "to a new directory");
  fs::remove(model.get_checkpoint(3));
  EXPECT_COMMAND_FAILS(command, "fold 3 has no final checkpoint");
}

TEST_F(HubPackage, PrivateDataLeavesOutCases) {
  write_cross_validation();
  answer_templates(" --private-data");
  ASSERT_COMMAND_SUCCEEDS(
      fmt::format("{0} && ! grep -r {1} hub && ! find hub | grep {1}", command, case_name));
  EXPECT_EQ(read_json(packaged_directory / "crossval_results_folds_0_1_2_3_4/summary.json")["num_cases"], 5);
}

}  // namespace
}  // namespace nnunet
