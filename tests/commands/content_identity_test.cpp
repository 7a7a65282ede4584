// Tests that caches and models identify files by content, not by name, size or modification time.
#include "commands/trained_model_fixture.h"
#include "dataset/splits.h"
#include "platform/directory_lock.h"

namespace nnunet {
namespace {

using testing::HasSubstr;

void edit_json(const fs::path& file, const std::function<void(Json&)>& edit) {
  Json json = read_json(file);
  edit(json);
  write_json(file, json);
}

// Changes the last voxel of an uncompressed image, and keeps the file's size and modification time.
void edit_last_voxel(const fs::path& file) {
  const fs::file_time_type modification_time = fs::last_write_time(file);
  Bytes bytes = read_file(file);
  bytes.back() ^= 1;
  write_file(file, as_string_view(bytes));
  fs::last_write_time(file, modification_time);
}

class ContentIdentity : public TrainedModelFixture {
 protected:
  static constexpr const char* kShortTrainingFlags = " --epochs 1 --iterations 1 --val_iterations 1";
  fs::path preprocessed_directory = directory.get_workspace().preprocessed_directory / kPhantomDatasetName;
};

TEST_F(ContentIdentity, ContinuePredictionSkipsOnlyUnchangedScanAndModel) {
  train_model({.case_count = 5, .test_case_count = 2, .file_extension = ".nii"});
  const auto expect_predicted_count = [&](int case_count) {
    ASSERT_COMMAND_SUCCEEDS("nnunet_predict -m model -i nnUNet_raw/*/imagesTs -o out --continue_prediction");
    EXPECT_THAT(output, HasSubstr(fmt::format("Predicted {} cases", case_count)));
  };
  expect_predicted_count(2);
  ASSERT_COMMAND_SUCCEEDS("touch nnUNet_raw/*/imagesTs/* model/fold_0/*.pth");
  expect_predicted_count(0);
  edit_last_voxel(raw_directory / "imagesTs/phantom_005_0000.nii");
  expect_predicted_count(1);
  edit_json(model_directory / "plans.json",
            [](Json& plans) { plans["configurations"]["3d_fullres"]["spacing"][0] = 2; });
  expect_predicted_count(2);
  edit_json(model_directory / "dataset.json",
            [](Json& dataset) { dataset["labels"] = {{"background", 0}, {"bright", 1}, {"dim", 2}}; });
  expect_predicted_count(2);
  ASSERT_COMMAND_SUCCEEDS(std::string("nnunet_train 1 3d_fullres 0 --overwrite") + kShortTrainingFlags);
  expect_predicted_count(2);
}

TEST_F(ContentIdentity, DetectsModifiedOrRemovedRawCase) {
  train_model({.case_count = 7, .file_extension = ".nii"});
  edit_last_voxel(raw_directory / "labelsTr/phantom_001.nii");
  EXPECT_COMMAND_FAILS("nnunet_train 1 3d_fullres 0 --val", "phantom_001 was changed");
  ASSERT_COMMAND_SUCCEEDS("nnunet_preprocess -d 1");
  EXPECT_THAT(output, HasSubstr("Preprocessed 1 cases"));
  EXPECT_EQ(read_file(preprocessed_directory / "gt_segmentations/phantom_001.nii"),
            read_file(raw_directory / "labelsTr/phantom_001.nii"));
  ASSERT_COMMAND_SUCCEEDS("nnunet_extract_fingerprint -d 1");
  EXPECT_THAT(output, testing::Not(HasSubstr("up to date")));
  ASSERT_COMMAND_SUCCEEDS(
      "touch nnUNet_raw/*/*Tr/* && nnunet_extract_fingerprint -d 1 && nnunet_preprocess -d 1");
  EXPECT_THAT(output, testing::AllOf(HasSubstr("is up to date"), HasSubstr("Preprocessed 0 cases")));

  ASSERT_COMMAND_SUCCEEDS("rm nnUNet_raw/*/*Tr/phantom_006*");
  edit_json(raw_directory / "dataset.json", [](Json& dataset) { dataset["numTraining"] = 6; });
  EXPECT_COMMAND_FAILS(std::string("nnunet_train 1 3d_fullres 1") + kShortTrainingFlags,
                       "phantom_006 was removed");
  ASSERT_COMMAND_SUCCEEDS(std::string("nnunet_preprocess -d 1 && nnunet_train 1 3d_fullres 1") +
                          kShortTrainingFlags);
  EXPECT_FALSE(fs::exists(preprocessed_directory / "gt_segmentations/phantom_006.nii"));
}

TEST_F(ContentIdentity, RejectsChangedLabelsOrPlansForTrainedModel) {
  train_model();
  const Bytes dataset = read_file(model_directory / "dataset.json"),
              summary = read_file(model_directory / "fold_0/validation/summary.json");
  const Json original_dataset = read_json(raw_directory / "dataset.json");
  edit_json(raw_directory / "dataset.json",
            [](Json& json) { json["labels"] = {{"background", 0}, {"bright", 1}, {"dim", 2}}; });
  EXPECT_COMMAND_FAILS("nnunet_train 1 3d_fullres 1", "the labels in");
  EXPECT_COMMAND_FAILS("nnunet_preprocess -d 1 && nnunet_train 1 3d_fullres 1", "whose labelling differs");
  write_json(raw_directory / "dataset.json", original_dataset);
  EXPECT_COMMAND_FAILS(
      "nnunet_plan_and_preprocess -d 1 -pl nnUNet_raw/narrow.yaml -overwrite_target_spacing 2 2 2 && "
      "nnunet_train 1 3d_fullres 0 --val",
      "whose preprocessing differs");
  EXPECT_EQ(read_file(model_directory / "dataset.json"), dataset);
  EXPECT_EQ(read_file(model_directory / "fold_0/validation/summary.json"), summary);
}

TEST_F(ContentIdentity, PreprocessingAndTrainingAreMutuallyExclusive) {
  prepare_phantoms(directory.get_workspace(),
                   {.case_count = 5, .shape = {8, 16, 16}, .file_extension = ".nii"});
  const std::string start_training_command =
      "nnunet_train 1 3d_fullres 0 --epochs 10000 --iterations 5 --val_iterations 1 >log & until grep -qs "
      "'Epoch 0' log || ! kill -0 $!; do sleep 0.01; done; ";
  ASSERT_COMMAND_SUCCEEDS(start_training_command + "nnunet_preprocess -d 1; printf x >>nnUNet_raw/" +
                          kPhantomDatasetName +
                          "/imagesTr/phantom_000_0000.nii; nnunet_preprocess -d 1; kill $!; wait");
  EXPECT_THAT(output, testing::AllOf(HasSubstr("Preprocessed 0 cases"),
                                     HasSubstr("a training is reading these files")));
  const DirectoryLock preprocessing_lock(preprocessed_directory / "nnUNetPlans_3d_fullres", "busy");
  EXPECT_COMMAND_FAILS("nnunet_train 1 3d_fullres 1", "the dataset is being preprocessed");
}

TEST_F(ContentIdentity, AddsNewCasesToGeneratedSplitsOnly) {
  const auto grow_dataset_and_train = [&](int case_count) {
    fs::remove_all(raw_directory);
    write_phantom_dataset(raw_directory, {.case_count = case_count, .shape = {8, 16, 16}});
    ASSERT_COMMAND_SUCCEEDS(
        fmt::format("nnunet_preprocess -d 1 && nnunet_train 1 3d_fullres 0 --overwrite {0} && nnunet_train 1 "
                    "3d_fullres 1 --overwrite {0} --set splits.stratify=true",
                    kShortTrainingFlags));
  };
  prepare_phantoms(directory.get_workspace(), {.case_count = 10, .shape = {8, 16, 16}});
  // Like version 0.1.0 and nnU-Net, write the splits without the record that marks them as generated.
  std::vector<std::string> case_names;
  for (int i = 0; i < 10; ++i) case_names.push_back(fmt::format("phantom_{:03}", i));
  write_splits(preprocessed_directory / "splits_final.json", make_five_fold_splits(case_names));
  grow_dataset_and_train(10);
  const std::array split_files{preprocessed_directory / "splits_final.json",
                               preprocessed_directory / "splits_stratified.json"};
  const std::array initial_splits{read_splits(split_files[0]), read_splits(split_files[1])};
  grow_dataset_and_train(15);
  grow_dataset_and_train(30);
  for (std::size_t i = 0; i < split_files.size(); ++i) {
    const std::vector<Split> updated_splits = read_splits(split_files[i]);
    for (std::size_t fold = 0; fold < 5; ++fold) {
      EXPECT_THAT(
          updated_splits[fold].validation,
          testing::AllOf(testing::SizeIs(6), testing::IsSupersetOf(initial_splits[i][fold].validation)));
      EXPECT_THAT(updated_splits[fold].train,
                  testing::AllOf(testing::SizeIs(24), testing::IsSupersetOf(initial_splits[i][fold].train)));
    }
  }

  const std::vector<Split> custom_splits{{{"phantom_000", "phantom_001"}, {"phantom_002"}}};
  write_splits(split_files[0], custom_splits);
  grow_dataset_and_train(31);
  EXPECT_EQ(read_splits(split_files[0]), custom_splits);
  write_splits(split_files[0], std::vector<Split>{{{"phantom_002"}, {"phantom_000"}}});
  EXPECT_COMMAND_FAILS("nnunet_train 1 3d_fullres 0 --val", "it would be validated on these training cases");
}

TEST_F(ContentIdentity, ReplanningPreservesEditsOrReportsConflict) {
  prepare_phantoms(directory.get_workspace(), {.case_count = 5});
  const fs::path file = preprocessed_directory / "nnUNetPlans.json";
  const auto read_configuration = [&] { return read_json(file)["configurations"]["3d_fullres"]; };
  const Json planned_configuration = read_configuration();
  edit_json(file, [](Json& plans) {
    plans["configurations"]["3d_fullres"].update({{"batch_size", 7}, {"spacing", {3, 3, 3}}});
  });
  const std::string plan_command = "nnunet_plan_experiment -d 1 -pl nnUNet_raw/narrow.yaml ";
  ASSERT_COMMAND_SUCCEEDS(plan_command + "&&" + plan_command);
  EXPECT_EQ(read_configuration()["batch_size"], 7);
  EXPECT_COMMAND_FAILS(plan_command + "-overwrite_target_spacing 2 2 2",
                       "/configurations/3d_fullres/spacing");
  // Plans from version 0.1.0 or nnU-Net have no .generated copy of the planner's output to compare with.
  EXPECT_COMMAND_FAILS("rm nnUNet_preprocessed/*/.*.generated && " + plan_command, "may have been edited");
  EXPECT_EQ(read_configuration()["batch_size"], 7);
  ASSERT_COMMAND_SUCCEEDS(plan_command + "--overwrite && rm nnUNet_preprocessed/*/.*.generated && " +
                          plan_command);
  EXPECT_EQ(read_configuration(), planned_configuration);
}

TEST_F(ContentIdentity, ReportsCaseWithSpacingInWrongUnits) {
  write_phantom_dataset(raw_directory, {.case_count = 5, .shape = {8, 16, 16}});
  const Phantom phantom = make_phantom({.shape = {8, 16, 16}, .spacing = {1500, 1000, 1000}}, 3);
  write_image(raw_directory / "imagesTr/phantom_003_0000.nii.gz", phantom.scan.image, phantom.scan.geometry);
  write_mask(raw_directory / "labelsTr/phantom_003.nii.gz", phantom.mask, phantom.scan.geometry);
  EXPECT_COMMAND_FAILS("nnunet_plan_and_preprocess -d 1", "phantom_003 has the spacing");
}

}  // namespace
}  // namespace nnunet
