// Tests the commands on files that nnU-Net 2.9.2 wrote.
#include "commands/shell.h"
#include "dataset/cases.h"
#include "models/checkpoint.h"
#include "preprocess/store.h"

namespace nnunet {
namespace {

class NnUNet29 : public Shell, public testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override {
    if (!fs::exists(reference_directory)) GTEST_SKIP() << "no test data in " << reference_directory;
    fs::create_directory_symlink(reference_directory, directory / "reference");
    // The reference has only the cases of its splits.
    const fs::path source_directory = prepare_real_dataset({directory / "source"}, GetParam());
    const Json split = read_json(reference_directory / "preprocessed/splits_final.json")[0];
    const auto predicted_files = find_masks(reference_directory / "predicted/3d_small");
    for (const CaseFiles& files :
         find_training_cases(source_directory, DatasetDescription::read(source_directory / "dataset.json"))) {
      if (!std::ranges::contains(split["train"], Json(files.name)) &&
          !std::ranges::contains(split["val"], Json(files.name)))
        continue;
      copy_file_atomically(files.label_file, raw_directory / "labelsTr" / files.label_file.filename());
      for (const fs::path& image : files.image_files) {
        copy_file_atomically(image, raw_directory / "imagesTr" / image.filename());
        if (predicted_files.contains(files.name))
          copy_file_atomically(image, directory / "in" / image.filename());
      }
    }
    copy_file_atomically(reference_directory / "preprocessed/dataset.json", raw_directory / "dataset.json");
  }

  // The fraction of either side's foreground voxels that have the same label.
  double compute_agreement(const std::string& actual_directory, const std::string& expected_directory) const {
    double matching_count = 0, foreground_count = 0;
    for (const auto& [name, file] : find_masks(directory / actual_directory)) {
      const Mask actual = read_mask_file(file),
                 expected = read_mask_file(directory / expected_directory / file.filename());
      for (Index i = 0; i < expected.get_voxel_count(); ++i) {
        foreground_count += actual.values.at(i) != 0 || expected.values[i] != 0 ? 1 : 0;
        matching_count += actual.values[i] != 0 && actual.values[i] == expected.values[i] ? 1 : 0;
      }
    }
    fmt::println("{}: {:.3f}% of {} foreground voxels agree", expected_directory,
                 100 * matching_count / foreground_count, foreground_count);
    return matching_count / foreground_count;
  }

  fs::path reference_directory = get_test_data_directory() / "reference-2.9" / GetParam(),
           raw_directory = directory.get_workspace().raw_directory / GetParam(),
           preprocessed_directory = directory.get_workspace().preprocessed_directory / GetParam();
  std::string model = "reference/models/nnUNetTrainer__nnUNetPlans__3d_small";
};

TEST_P(NnUNet29, PredictsSameMasks) {
  ASSERT_COMMAND_SUCCEEDS("nnunet_predict_streaming -i in -o out --float32 -m " + model);
  EXPECT_GE(compute_agreement("out", "reference/predicted/3d_small"), 0.998);
  EXPECT_GE(compute_agreement("out", "reference/predicted/3d_small_streaming"), 0.998);
  EXPECT_COMMAND_FAILS("nnunet_predict_streaming -i in -o out --force_trilinear -m " + model,
                       "--force_trilinear");
}

TEST_P(NnUNet29, PlansAndPreprocessesIdentically) {
  ASSERT_COMMAND_SUCCEEDS("nnunet_plan_and_preprocess -c 3d_fullres -d " + GetParam() +
                          " && nnunet_extract_sampling_locations -d " + GetParam());
  const Json plans = read_json(preprocessed_directory / "nnUNetPlans.json"),
             expected_plans = read_json(reference_directory / "preprocessed/nnUNetPlans.json");
  for (const char* key :
       {"/image_reader_writer", "/transpose_forward", "/configurations/3d_fullres/patch_size",
        "/configurations/3d_fullres/spacing", "/configurations/2d/batch_size"})
    EXPECT_EQ(plans.at(Json::json_pointer(key)), expected_plans.at(Json::json_pointer(key))) << key;
  const CaseStore actual(preprocessed_directory / "nnUNetPlans_3d_fullres"),
      expected(reference_directory / "preprocessed/nnUNetPlans_3d_fullres");
  ASSERT_THAT(expected.list_case_names(), testing::SizeIs(2));
  for (const std::string& name : expected.list_case_names()) {
    const Mask mask = expected.read_mask(name);
    EXPECT_TRUE(actual.read_mask(name) == mask) << name;
    EXPECT_LT(compute_max_difference(actual.read_image(name).values, expected.read_image(name).values), 1e-4);
    const CaseGeometry geometry = read_case_geometry(actual.get_properties_file(name), {}),
                       expected_geometry = read_case_geometry(expected.get_properties_file(name), {});
    EXPECT_EQ(geometry.crop_box, expected_geometry.crop_box);
    EXPECT_LT(compute_grid_distance(geometry.image_geometry.stored_grid,
                                    expected_geometry.image_geometry.stored_grid)
                  .max_voxels,
              1e-3);

    const auto locations = SamplingStore(actual.get_sampling_directory()).read_locations(name, mask.shape),
               expected_locations =
                   SamplingStore(expected.get_sampling_directory()).read_locations(name, mask.shape);
    ASSERT_EQ(locations.size(), expected_locations.size());
    for (std::size_t t = 0; t < locations.size(); ++t) {
      EXPECT_EQ(locations[t].target.get_key(), expected_locations[t].target.get_key());
      ASSERT_LT(locations[t].voxels.size(), 10'000) << "both sides keep all voxels only below this count";
      EXPECT_TRUE(locations[t].voxels == expected_locations[t].voxels);
    }
  }
}

TEST_P(NnUNet29, ResumesTrainingOnItsPreprocessedCases) {
  const std::string results = "nnUNet_results/" + GetParam(),
                    fold = results + "/nnUNetTrainer__nnUNetPlans__3d_small/fold_all";
  ASSERT_COMMAND_SUCCEEDS(fmt::format(
      "mkdir -p nnUNet_preprocessed {0} && cp -r reference/preprocessed/. nnUNet_preprocessed/{1} && "
      "cp {2}/*.json {0}/.. && cp {2}/fold_0/checkpoint_latest.safetensors {0} && chmod -R u+w nnUNet_* && "
      "cp {2}/plans.json nnUNet_preprocessed/{1}/nnUNetPlans.json && "
      "mv nnUNet_raw/{1}/labelsTr nnUNet_preprocessed/{1}/gt_segmentations && rm -r nnUNet_raw",
      fold, GetParam(), model));
  const std::string train =
      "nnunet_train " + GetParam() + " 3d_small all --c --epochs 3 --iterations 2 --val_iterations 1";
  ASSERT_COMMAND_SUCCEEDS(train);
  EXPECT_THAT(output, testing::HasSubstr("Resuming at epoch 2"));
  EXPECT_THAT(CheckpointFile(directory / fold / "checkpoint_final.pth").get_metadata().logging["lrs"],
              testing::SizeIs(3));
  EXPECT_FALSE(fs::exists(directory / fold / "checkpoint_latest.safetensors"));

  // Its final checkpoints have no optimizer state.
  ASSERT_COMMAND_SUCCEEDS(
      fmt::format("rm {0}/checkpoint_* && cp {1}/fold_0/checkpoint_final.safetensors {0} && {2} --epochs 4",
                  fold, model, train));
  EXPECT_THAT(output, testing::HasSubstr("no optimizer state"));
}

TEST_P(NnUNet29, EnsemblesStreamedProbabilities) {
  ASSERT_COMMAND_SUCCEEDS(
      "mkdir a && cp reference/predicted/3d_small_streaming/*.b2nd "
      "reference/predicted/3d_small_streaming/*_properties.json " +
      model + "/*.json a && cp -r a b && nnunet_ensemble -i a b -o out");
  EXPECT_GE(compute_agreement("out", "reference/predicted/3d_small_streaming"), 0.998);
}

INSTANTIATE_TEST_SUITE_P(Reference, NnUNet29,
                         testing::Values("Dataset004_Hippocampus", "Dataset503_ThickSlice"));

class NnUNet29Hub : public NnUNet29 {};

TEST_P(NnUNet29Hub, PredictsWithHalfPrecisionWeightsAndPostprocesses) {
  model = "reference/hub/" + GetParam() + "/nnUNetTrainer__nnUNetPlans__3d_small";
  ASSERT_COMMAND_SUCCEEDS("nnunet_predict -i in -o out --disable_tta -m " + model);
  EXPECT_GE(compute_agreement("out", "reference/predicted/hub"), 0.998);
  for (const std::string extension : {"json", "pkl"}) {
    ASSERT_COMMAND_SUCCEEDS(
        fmt::format("nnunet_apply_postprocessing -i reference/predicted/hub -o {0} -pp_file "
                    "reference/predicted/hub/postprocessing.{0} "
                    "-plans_json {1}/plans.json -dataset_json {1}/dataset.json",
                    extension, model));
    EXPECT_EQ(compute_agreement(extension, "reference/predicted/hub/postprocessed"), 1);
  }
}

INSTANTIATE_TEST_SUITE_P(Reference, NnUNet29Hub, testing::Values("Dataset004_Hippocampus"));

}  // namespace
}  // namespace nnunet
