// Tests workflows of several commands: cross-validation, model archives, pretraining and overlays.
#include "commands/shell.h"
#include "formats/zip.h"
#include "helpers/loopback_server.h"

namespace nnunet {
namespace {

using testing::HasSubstr;

std::string make_download_command(const LoopbackServer& server) {
  return "nnunet_download_pretrained_model_by_url " + server.get_url("model.zip");
}

void add_cascade(const fs::path& file) {
  Json plans = read_json(file);
  Json& configurations = plans["configurations"];
  configurations["3d_lowres"] = {{"inherits_from", "3d_fullres"},
                                 {"data_identifier", "low"},
                                 {"spacing", {2, 1.5, 1.5}},
                                 {"next_stage", "3d_cascade_fullres"}};
  configurations["3d_cascade_fullres"] = {{"inherits_from", "3d_fullres"}, {"previous_stage", "3d_lowres"}};
  write_json(file, plans);
}

TEST_F(Shell, CrossValidatesSelectsExportsAndInstallsModel) {
  prepare_phantoms(directory.get_workspace(),
                   {.case_count = 10, .test_case_count = 2, .shape = {16, 24, 24}});
  add_cascade(directory.get_workspace().preprocessed_directory / kPhantomDatasetName / "nnUNetPlans.json");
  ASSERT_COMMAND_SUCCEEDS("nnunet_preprocess -d 1");
  EXPECT_COMMAND_FAILS("nnunet_train 1 3d_cascade_fullres 0", "train all folds of 3d_lowres first");
  ASSERT_COMMAND_SUCCEEDS(
      "for c in 2d 3d_lowres 3d_cascade_fullres; do for f in 0 1 2 3 4; do "
      "nnunet_train 1 $c $f --epochs 2 --iterations 30 --val_iterations 1 --seed 0 --npz || exit; done; "
      "done");
  ASSERT_COMMAND_SUCCEEDS("nnunet_accumulate_crossval_results 1 -c 2d -o gathered");
  EXPECT_THAT(output, HasSubstr("over 10 cases"));

  ASSERT_COMMAND_SUCCEEDS("nnunet_find_best_configuration 1");
  const Json inference_information = read_json(directory.get_workspace().results_directory /
                                               kPhantomDatasetName / "inference_information.json");
  EXPECT_EQ(inference_information["all_results"].size(), 6);
  const Json& best_result = inference_information["best_model_or_ensemble"];
  EXPECT_EQ(best_result["result_on_crossval_pre_pp"],
            *std::max_element(inference_information["all_results"].begin(),
                              inference_information["all_results"].end()));
  EXPECT_GE(best_result["result_on_crossval_post_pp"], best_result["result_on_crossval_pre_pp"]);

  ASSERT_COMMAND_SUCCEEDS(
      "nnunet_export_model_to_zip -d 1 -o all.zip && nnunet_export_model_to_zip -d 1 -o cascade.zip -c "
      "3d_lowres 3d_cascade_fullres");
  ASSERT_COMMAND_SUCCEEDS("rm -r nnUNet_results && nnunet_install_pretrained_model_from_zip all.zip");
  ASSERT_COMMAND_SUCCEEDS(
      "cp -r nnUNet_raw/*/imagesTs INPUT_FOLDER && sh -e nnUNet_results/*/inference_instructions.txt");
  ASSERT_COMMAND_SUCCEEDS("nnunet_evaluate_simple nnUNet_raw/*/labelsTs OUTPUT_FOLDER_PP -l 1 2");
  EXPECT_GT(read_json(directory / "OUTPUT_FOLDER_PP/summary.json")["foreground_mean"]["Dice"], 0.85);

  // Without -prev_stage_predictions, a cascade predicts its first stage itself and gives the same mask.
  ASSERT_COMMAND_SUCCEEDS("nnunet_predict -i INPUT_FOLDER -o low -d 1 -c 3d_lowres");
  ASSERT_COMMAND_SUCCEEDS(
      "nnunet_predict -i INPUT_FOLDER -o given -d 1 -c 3d_cascade_fullres -prev_stage_predictions low");
  ASSERT_COMMAND_SUCCEEDS("nnunet_predict_from_modelfolder -i INPUT_FOLDER -o alone -m cascade.zip");
  EXPECT_EQ(read_mask_file(directory / "alone/phantom_010.nii.gz"),
            read_mask_file(directory / "given/phantom_010.nii.gz"));
}

class ArchiveCommands : public Shell {
 protected:
  std::string write_archive_with_entry(const std::string& entry, std::string_view contents) const {
    ZipWriter archive(directory / "model.zip", true);
    archive.add_buffers("Dataset001_A/model/fold_0/checkpoint_final.pth", {contents});
    archive.add_buffers(entry, {contents});
    archive.commit();
    return std::string(as_string_view(read_file(directory / "model.zip")));
  }

  fs::path results_directory = directory.get_workspace().results_directory;
};

TEST_F(ArchiveCommands, InstallsOnlyCompleteDownloads) {
  const std::string archive = write_archive_with_entry("Dataset001_A/model/plans.json", "{}");
  const std::string response = make_http_response(200, archive);
  const auto make_server = [](const std::string& bytes) {
    return LoopbackServer([=](const std::string&) { return bytes; });
  };
  EXPECT_COMMAND_FAILS(make_download_command(make_server(make_http_response(404, ""))), "404");
  EXPECT_COMMAND_FAILS(make_download_command(make_server(response.substr(0, response.size() - 9))),
                       "error: the download failed");
  EXPECT_TRUE(fs::is_empty(results_directory));
  ASSERT_COMMAND_SUCCEEDS(make_download_command(make_server(response)));
  EXPECT_EQ(as_string_view(read_file(results_directory / "Dataset001_A/model/plans.json")), "{}");
}

TEST_F(ArchiveCommands, InstallRejectsPathTraversalAndRequiresOverwrite) {
  const std::string install_command = "nnunet_install_pretrained_model_from_zip model.zip";
  write_archive_with_entry("Dataset001_A/../../escaped", "x");
  EXPECT_COMMAND_FAILS(install_command, "cannot be used");
  EXPECT_TRUE(fs::is_empty(results_directory));
  write_archive_with_entry("Dataset001_A/model/plans.json", "first");
  ASSERT_COMMAND_SUCCEEDS(install_command + " && " + install_command);
  write_archive_with_entry("Dataset001_A/model/plans.json", "second");
  EXPECT_COMMAND_FAILS(install_command, "--overwrite");
  ASSERT_COMMAND_SUCCEEDS(install_command + " --overwrite");
  EXPECT_EQ(as_string_view(read_file(results_directory / "Dataset001_A/model/plans.json")), "second");
}

TEST_F(Shell, PretrainsOnAnotherDatasetWithTransferredPlans) {
  prepare_phantoms(directory.get_workspace(), {.case_count = 5});
  const fs::path task_directory = directory / "Task002_Old";
  write_phantom_dataset(task_directory, {.case_count = 5, .shape = {20, 20, 20}});
  write_file(
      task_directory / "dataset.json",
      R"({"modality": {"0": "MRI"}, "labels": {"0": "background", "1": "a", "2": "b", "3": "c"}, "numTraining": 5})");
  ASSERT_COMMAND_SUCCEEDS(
      "nnunet_convert_old_nnUNet_dataset Task002_Old Dataset002_Old && nnunet_plan_and_preprocess -d 2 "
      "--no_pp");
  ASSERT_COMMAND_SUCCEEDS(
      "nnunet_move_plans_between_datasets -s 1 -t 2 -sp nnUNetPlans -tp moved && nnunet_preprocess -d 2 "
      "-plans_name moved -c 2d");
  EXPECT_TRUE(fs::exists(directory / "nnUNet_preprocessed/Dataset002_Old/moved_2d"));
  ASSERT_COMMAND_SUCCEEDS("nnunet_train 2 2d 0 -p moved --epochs 1 --iterations 40 --val_iterations 1");

  const auto train_and_get_first_loss = [&](const std::string& options) {
    EXPECT_EQ(run_command("nnunet_train 1 2d 0 --epochs 1 --iterations 1 --val_iterations 1 --seed 0 "
                          "--disable_checkpointing" +
                          options),
              0)
        << output;
    return std::stod(output.substr(output.find("train_loss ") + 11));
  };
  EXPECT_NE(
      train_and_get_first_loss(" -pretrained_weights nnUNet_results/*Old/*/fold_0/checkpoint_final.pth"),
      train_and_get_first_loss(""));
}

TEST_F(Shell, OverlaysColorLabeledVoxels) {
  prepare_phantoms(directory.get_workspace(), {.case_count = 5});
  ASSERT_COMMAND_SUCCEEDS(
      "nnunet_plot_overlay_pngs -d 1 -o preprocessed && nnunet_plot_overlay_pngs -d 1 -o raw --use_raw");
  for (const char* source : {"preprocessed", "raw"}) {
    const Image overlay = read_scan({}, ImageReader::from_name("NaturalImage2DIO"),
                                    std::array{directory / source / "phantom_004.png"}, 3)
                              .image;
    // Preprocessing reorients the LPS phantoms to RAS, which mirrors x.
    const Index y = overlay.shape[1] / 2, width = overlay.shape[2];
    const Index foreground_x = std::string_view(source) == "raw" ? width / 4 : width - 1 - width / 4;
    EXPECT_EQ(overlay.get_row(0, 0, 0)[0], overlay.get_row(1, 0, 0)[0]);
    EXPECT_GT(overlay.get_row(0, 0, y)[foreground_x], overlay.get_row(1, 0, y)[foreground_x]);
  }
}

}  // namespace
}  // namespace nnunet
