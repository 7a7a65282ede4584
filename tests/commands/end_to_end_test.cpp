// End-to-end tests of planning, training, prediction and evaluation through the executables.
#include "commands/shell.h"
#include "formats/zip.h"

namespace nnunet {
namespace {

using testing::HasSubstr;

constexpr const char* kShortTrainingFlags = " --epochs 1 --iterations 2 --val_iterations 1";

class EndToEnd : public Shell {
 protected:
  fs::path raw_directory = directory.get_workspace().raw_directory / kPhantomDatasetName;
  fs::path model_directory = directory.get_workspace().results_directory / kPhantomDatasetName /
                             "nnUNetTrainer__nnUNetPlans__3d_fullres";

  double read_mean_dice(const fs::path& prediction_directory) const {
    return read_json(directory / prediction_directory / "summary.json")["foreground_mean"]["Dice"];
  }
};

TEST_F(EndToEnd, TrainsPredictsAndEvaluates) {
  prepare_phantoms(directory.get_workspace(), {});
  ASSERT_COMMAND_SUCCEEDS(
      "nnunet_train 3d_fullres 1 0 --epochs 3 --iterations 40 --val_iterations 2 --seed 0");
  EXPECT_THAT(output, testing::AllOf(HasSubstr("nnUNet_results is not set"), HasSubstr("Pseudo dice ["),
                                     HasSubstr("Epoch time: ")));
  EXPECT_GT(read_mean_dice(model_directory / "fold_0/validation"), 0.9);
  EXPECT_EQ(read_json(model_directory / "fold_0/recipe.json")["iterations"], 40);
  ASSERT_COMMAND_SUCCEEDS(
      "nnunet_predict -i nnUNet_raw/*/imagesTs -o out -d Task001_Phantoms -c 3d_fullres -f 0");
  ASSERT_COMMAND_SUCCEEDS(
      "nnunet_evaluate_folder nnUNet_raw/*/labelsTs out -djfile out/dataset.json -pfile out/plans.json");
  EXPECT_GT(read_mean_dice("out"), 0.9);

  // With permuted and flipped axes, the scan gives the same mask in world coordinates, on the new grid.
  const Scan scan = read_scan({}, {}, std::array{raw_directory / "imagesTs/phantom_020_0000.nii.gz"}, 1);
  const AxisOrder order{{2, 0, 1}, {true, false, true}};
  write_image(directory / "turned.nrrd", reorder_axes(scan.image, order),
              {reorder_axes(scan.geometry.stored_grid, order)});
  ASSERT_COMMAND_SUCCEEDS("nnunet_predict -m nnUNet_results/*/*/fold_0 -i turned.nrrd -o mask.nrrd");
  EXPECT_EQ(read_mask_file(directory / "mask.nrrd"),
            reorder_axes(read_mask_file(directory / "out/phantom_020.nii.gz"), order));
}

TEST_F(EndToEnd, TrainsOnPngImagesIn2D) {
  prepare_phantoms(directory.get_workspace(),
                   {.shape = {1, 48, 48}, .file_extension = ".png", .use_regions = true});
  ASSERT_COMMAND_SUCCEEDS("nnunet_train 1 2d all --epochs 3 --iterations 50 --val_iterations 1 --seed 0");
  ASSERT_COMMAND_SUCCEEDS(
      "nnunet_predict -i nnUNet_raw/*/imagesTs -o out -d 1 -c 2d && nnunet_evaluate_folder "
      "nnUNet_raw/*/labelsTs out");
  EXPECT_GT(read_mean_dice("out"), 0.9);
}

TEST_F(EndToEnd, TrainAcceptsThreeArgumentOrdersAndProtectsExistingRuns) {
  prepare_phantoms(directory.get_workspace(), {.case_count = 5});
  const std::string short_training_flags = kShortTrainingFlags;
  ASSERT_COMMAND_SUCCEEDS("nnunet_train 3d_fullres 1 0" + short_training_flags);
  ASSERT_COMMAND_SUCCEEDS("nnUNet_n_proc_DA=0 nnunet_train Dataset001_Phantoms 3d_fullres 1" +
                          short_training_flags);
  ASSERT_COMMAND_SUCCEEDS("nnunet_train 3d_fullres nnUNetTrainerV2 Task001_Phantoms 2 -p nnUNetPlansv2.1" +
                          short_training_flags + (is_plugin_enabled("libtorch") ? " --engine plain" : ""));
  for (const char* fold : {"fold_0", "fold_1", "fold_2"})
    EXPECT_TRUE(fs::exists(model_directory / fold / "checkpoint_final.pth"));
  EXPECT_COMMAND_FAILS("nnunet_train 3d_fullres 1 0" + short_training_flags, "--c continues it");
  ASSERT_COMMAND_SUCCEEDS("nnunet_train 3d_fullres 1 0 --overwrite" + short_training_flags);
  ASSERT_COMMAND_SUCCEEDS("nnunet_train 3d_fullres 1 0 --val --val_best --npz");
  EXPECT_EQ(list_directory(model_directory / "fold_0/validation").size(), 4);
  ASSERT_COMMAND_SUCCEEDS("nnunet_plan_experiment -d 1");
  EXPECT_COMMAND_FAILS("nnunet_train 3d_fullres 1 3" + short_training_flags, "whose network differs");
  EXPECT_COMMAND_FAILS("nnunet_train 3d_fullres 1 0 --overwrite" + short_training_flags,
                       "whose network differs");
  EXPECT_TRUE(fs::exists(model_directory / "fold_0/checkpoint_final.pth"));
  ASSERT_COMMAND_SUCCEEDS("nnunet_plan_experiment -d 1 -overwrite_target_spacing 2 2 2");
  EXPECT_COMMAND_FAILS("nnunet_train 3d_fullres 1 0 -tr nnUNetTrainerNoDA" + short_training_flags,
                       "preprocessed for other plans");
}

TEST_F(EndToEnd, InvalidCaseWritesNoOutputAndOtherCasesSucceed) {
  prepare_phantoms(directory.get_workspace(), {.case_count = 5, .channel_name = "CT"});
  ASSERT_COMMAND_SUCCEEDS(std::string("nnunet_train 3d_fullres 1 0") + kShortTrainingFlags);
  const fs::path truncated_file = raw_directory / "imagesTs/phantom_006_0000.nii.gz";
  const Bytes original_bytes = read_file(truncated_file);
  write_file(truncated_file, as_string_view(original_bytes).substr(0, original_bytes.size() / 2));
  const Phantom wrong_unit_phantom = make_phantom({.spacing = {15, 10, 10}, .relative_variation = 0}, 0);
  write_image(raw_directory / "imagesTs/metres.nii", wrong_unit_phantom.scan.image,
              wrong_unit_phantom.scan.geometry);

  const std::string predict_command =
      "nnunet_predict -m nnUNet_results/*/* -i nnUNet_raw/*/imagesTs -o out --continue_prediction";
  EXPECT_COMMAND_FAILS(predict_command, "phantom_006_0000.nii.gz: the compressed data is cut short");
  EXPECT_THAT(output, HasSubstr("metres: the voxel spacing [15, 10, 10] makes the scan far larger"));
  EXPECT_THAT(list_directory(directory / "out"),
              testing::ElementsAre("dataset.json", "phantom_005.nii.gz", "phantom_007.nii.gz",
                                   "phantom_008.nii.gz", "plans.json", "prediction.json"));

  write_file(truncated_file, as_string_view(original_bytes));
  fs::remove(raw_directory / "imagesTs/metres.nii");
  ASSERT_COMMAND_SUCCEEDS(predict_command);
  EXPECT_THAT(output, HasSubstr("Predicted 1 cases"));
  ASSERT_COMMAND_SUCCEEDS(predict_command + " --disable_tta -num_parts 2 -part_id 1 -npp 0 -nps 0");
  EXPECT_THAT(output, HasSubstr("Predicted 2 cases"));
  EXPECT_COMMAND_FAILS(predict_command + " --memory 1M", "needs about");
  EXPECT_COMMAND_FAILS("nnunet_predict -m nnUNet_results/*/* -i out -o out/.", "would overwrite");
}

TEST_F(EndToEnd, ResumeAfterSigtermMatchesUninterruptedRun) {
  prepare_phantoms(directory.get_workspace(), {.case_count = 5});
  const std::string command =
      "nnunet_train 3d_fullres 1 0 --epochs 4 --iterations 30 --val_iterations 1 --seed 5";
  ASSERT_COMMAND_SUCCEEDS("nnUNet_results=whole " + command + " --npz");
  EXPECT_EQ(run_command(command +
                        " >log & until grep -qs 'Epoch 1' log; do sleep 0.01; done; kill -TERM $!; wait $!"),
            75);
  write_file(model_directory / "fold_0/checkpoint_final.pth", "");
  ASSERT_COMMAND_SUCCEEDS("nnunet_train 3d_fullres 1 0 --c --npz");
  EXPECT_THAT(output, testing::AllOf(HasSubstr("Skipping"), HasSubstr("Resuming at epoch")));
  const fs::path validation_directory = model_directory / "fold_0/validation",
                 uninterrupted_directory =
                     directory / "whole" /
                     fs::relative(validation_directory, directory.get_workspace().results_directory);
  const std::string name = list_directory(validation_directory).at(1);
  ASSERT_THAT(name, testing::EndsWith(".npz"));
  const auto read_saved_probabilities = [](const fs::path& file) {
    return ZipReader(file).read("probabilities.npy");
  };
  EXPECT_EQ(read_saved_probabilities(validation_directory / name),
            read_saved_probabilities(uninterrupted_directory / name));
}

TEST_F(Shell, UsageErrorsNameTheOption) {
  EXPECT_COMMAND_FAILS("nnunet_predict -i a -o b -stepsize 1", "did you mean -step_size?");
  EXPECT_COMMAND_FAILS("nnunet_predict -i a", "missing -o");
  EXPECT_COMMAND_FAILS("nnunet_plan_and_preprocess -d 4 -np two", "\"two\" is not a whole number");
  EXPECT_COMMAND_FAILS("nnUNet_raw=/nowhere nnunet_plan_and_preprocess -d 4", "no dataset 4 in /nowhere");
  EXPECT_COMMAND_FAILS("nnunet_train 3d_fullres 4 0 -device mps", "cannot be \"mps\"");
  ASSERT_COMMAND_SUCCEEDS("nnunet_train --help");
  EXPECT_THAT(output, HasSubstr("--val_iterations"));
}

TEST_F(Shell, PlanningDoesNotRequireImages) {
  ASSERT_COMMAND_SUCCEEDS(
      "nnunet_make_phantoms nnUNet_raw/Dataset002_P --cases 5 && nnunet_extract_fingerprint -d 2 && rm -r "
      "nnUNet_raw/*/*Tr");
  ASSERT_COMMAND_SUCCEEDS(
      "nnunet_plan_experiment -d 2 -pl nnUNetPlannerResEncM -overwrite_target_spacing 2 1 1 "
      "-overwrite_plans_name mine");
  EXPECT_EQ(
      read_json(directory /
                "nnUNet_preprocessed/Dataset002_P/mine.json")["configurations"]["3d_fullres"]["spacing"],
      Json({2, 1, 1}));
}

}  // namespace
}  // namespace nnunet
