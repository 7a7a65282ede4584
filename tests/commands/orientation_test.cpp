// Tests that a scan gives the same mask in every stored orientation, and that mixed orientations are
// rejected if the training orientation is unknown.
#include <nnunet/model.h>

#include "commands/trained_model_fixture.h"
#include "planning/plans.h"

namespace nnunet {
namespace {

using testing::HasSubstr;

class Orientation : public TrainedModelFixture {
 protected:
  // Creates a model that was trained on LPS scans but, like nnU-Net 2.8's, records no orientation in its
  // plans. Writes one scan to mixed/ in two orientations.
  void SetUp() override {
    train_model({.case_count = 5, .test_case_count = 1}, {{"overwrite_image_reader_writer", "SimpleITKIO"}});
    const Scan scan = read_scan({}, {}, std::array{scan_file}, 1);
    write_image(directory / "mixed/original.nii", scan.image, scan.geometry);
    write_image(directory / "mixed/turned.nii", reorder_axes(scan.image, order),
                {reorder_axes(scan.geometry.stored_grid, order)});
    ASSERT_COMMAND_SUCCEEDS("nnunet_predict -m model -i mixed/original.nii -o expected.nii");
    Json plans = read_json(model_directory / "plans.json");
    plans.erase(kExtraKey);
    write_json(model_directory / "plans.json", plans);
  }

  void expect_same_mask(const std::string& command) {
    ASSERT_COMMAND_SUCCEEDS("rm -rf out; " + command);
    const Mask expected = read_mask_file(directory / "expected.nii");
    EXPECT_EQ(read_mask_file(directory / "out/original.nii.gz"), expected) << command;
    EXPECT_EQ(read_mask_file(directory / "out/turned.nii.gz"), reorder_axes(expected, order)) << command;
  }

  const std::string predict_command = "nnunet_predict -m model -i mixed -o out ";
  const AxisOrder order{{2, 0, 1}, {true, false, true}};
};

TEST_F(Orientation, ResolvesTrainingOrientationFromEverySource) {
  expect_same_mask(predict_command);
  EXPECT_THAT(output, HasSubstr("reoriented to LPS"));
  expect_same_mask("mv nnUNet_raw elsewhere && rm -r nnUNet_preprocessed/*/gt_segmentations && " +
                   predict_command);
  expect_same_mask("rm -r nnUNet_preprocessed && nnUNet_raw=elsewhere " + predict_command);
  expect_same_mask(predict_command + "--orientation LPS");
  Json dataset = read_json(model_directory / "dataset.json");
  dataset["image_orientation"] = "RAI";  // the Spinal Cord Toolbox's name for LPS
  write_json(model_directory / "dataset.json", dataset);
  expect_same_mask(predict_command);
}

TEST_F(Orientation, RejectsMixedInputsIfTrainingOrientationIsUnknown) {
  ASSERT_COMMAND_SUCCEEDS("rm -r nnUNet_raw nnUNet_preprocessed");
  EXPECT_COMMAND_FAILS(predict_command, "stored in different orientations");
  EXPECT_COMMAND_FAILS(predict_command + "-num_parts 2", "--orientation");
  EXPECT_FALSE(fs::exists(directory / "out"));
  ASSERT_COMMAND_SUCCEEDS(predict_command + "--orientation stored");
  ASSERT_COMMAND_SUCCEEDS("nnunet_predict -m model -i mixed/original.nii -o alone.nii");
  EXPECT_THAT(output, HasSubstr("taken as stored, which is LPS"));
  EXPECT_EQ(read_mask_file(directory / "alone.nii"), read_mask_file(directory / "expected.nii"));

  Model library_model(model_directory.string());
  const std::vector<float> values(16 * 16 * 16, 1);
  ImageView image{3, {16, 16, 16}, {1, 1, 1.5}, {1, 0, 0, 0, 1, 0, 0, 0, 1}, 1, values.data()};
  for (int call_index = 0; call_index < 2; ++call_index)
    EXPECT_EQ(library_model.predict(image).labels.size(), values.size());
  image.direction[0] = -1;
  EXPECT_THAT([&] { library_model.predict(image); },
              testing::ThrowsMessage<Failure>(HasSubstr("different orientations")));
}

using DefaultOrientation = TrainedModelFixture;

TEST_F(DefaultOrientation, VolumeWithoutDirectionsUsesTrainingOrientation) {
  train_model({.case_count = 5, .test_case_count = 1});
  Scan scan = read_scan({}, {}, std::array{scan_file}, 1);
  scan.geometry.stored_grid.nifti_transforms->qform_code =
      scan.geometry.stored_grid.nifti_transforms->sform_code = 0;
  write_image(directory / "scan.nii", scan.image, scan.geometry);
  ASSERT_FALSE(read_image_geometry({}, directory / "scan.nii").stored_grid.has_position);
  ASSERT_COMMAND_SUCCEEDS(
      "nnunet_predict -m model -i scan.nii -o mask.nii && nnunet_predict -m model -i nnUNet_raw/*/imagesTs "
      "-o out");
  EXPECT_EQ(read_mask_file(directory / "mask.nii"), read_mask_file(directory / "out/phantom_005.nii.gz"));
}

TEST_F(Shell, PlannerSelectsReorientingReaderUnlessDatasetIsLegacy) {
  const auto plan_and_get_reader = [&](const std::string& flags) {
    EXPECT_EQ(run_command("nnunet_plan_and_preprocess -d 1 --no_pp " + flags), 0) << output;
    return Plans::read(directory.get_workspace().preprocessed_directory / kPhantomDatasetName /
                       "nnUNetPlans.json")
        .reader;
  };
  write_phantom_dataset(directory.get_workspace().raw_directory / kPhantomDatasetName, {.case_count = 5});
  EXPECT_EQ(plan_and_get_reader("").name, "SimpleITKIOWithReorient");
  const fs::path file =
      directory.get_workspace().preprocessed_directory / kPhantomDatasetName / "dataset_fingerprint.json";
  Json fingerprint = read_json(file);
  fingerprint.erase(kExtraKey);
  fingerprint.erase("image_reader_writer");
  write_json(file, fingerprint);
  const ImageReader legacy_reader = plan_and_get_reader("");
  EXPECT_EQ(legacy_reader.name, "SimpleITKIO");
  EXPECT_EQ(legacy_reader.orientation, "LPS");
  EXPECT_EQ(plan_and_get_reader("--clean").name, "SimpleITKIOWithReorient");
}

}  // namespace
}  // namespace nnunet
