// Tests nnunet_predict's probability images, volume table and postprocessing, and nnunet_run end to end.
#include "commands/trained_model_fixture.h"
#include "evaluate/postprocess.h"
#include "models/checkpoint.h"
#include "planning/plans.h"

namespace nnunet {
namespace {

using testing::HasSubstr;

using PredictCommand = TrainedModelFixture;

TEST_F(PredictCommand, ProbabilityImagesAndVolumesMatchMask) {
  train_model();
  const Scan scan = read_scan({}, {}, std::array{scan_file}, 1);
  const AxisOrder order{{2, 0, 1}, {true, false, true}};
  write_image(directory / "in/=1.nrrd", reorder_axes(scan.image, order),
              {reorder_axes(scan.geometry.stored_grid, order)});
  const std::string command = "nnunet_predict -m model -i in -o out --probability_images --volumes --c";
  ASSERT_COMMAND_SUCCEEDS(command);
  EXPECT_FALSE(fs::exists(directory / "out/=1.npz"));
  const Mask mask = read_mask_file(directory / "out/=1.nii.gz");
  std::vector<fs::path> files;
  for (int label = 0; label < 3; ++label)
    files.push_back(directory / fmt::format("out/=1_probabilities/label_{}.nii.gz", label));
  const Image probabilities = read_scan({}, {}, files, 3).image;
  Mask argmax_mask(1, probabilities.shape);
  for (Index i = 0; i < mask.get_voxel_count(); ++i)
    argmax_mask.values[i] =
        LabelScheme{.label_count = 3}.logits_to_label(&probabilities.values[i], mask.get_voxel_count());
  EXPECT_EQ(argmax_mask, mask);

  const Index label_voxel_count = std::ranges::count(mask.values, 1);
  const Spacing spacing = scan.geometry.get_spacing();
  const std::string table(as_string_view(read_file(directory / "out/volumes.csv")));
  ASSERT_GT(label_voxel_count, 0);
  EXPECT_THAT(table, testing::StartsWith("case,label,voxels,ml\r\n\"'=1\","));
  const std::string row_prefix = fmt::format("\",{},", label_voxel_count);
  EXPECT_NEAR(std::stod(table.substr(table.find(row_prefix) + row_prefix.size())),
              label_voxel_count * spacing[0] * spacing[1] * spacing[2] / 1000, 1e-4);
  ASSERT_COMMAND_SUCCEEDS(command);
  EXPECT_THAT(output, HasSubstr("Predicted 0 cases"));
  EXPECT_EQ(as_string_view(read_file(directory / "out/volumes.csv")), table);
}

TEST_F(PredictCommand, AppliesDefaultOrRequestedPostprocessing) {
  train_model();
  // Appends the first half of the scan along z, so that each organ gets a second, truncated component.
  const Scan scan = read_scan({}, {}, std::array{scan_file}, 1);
  Grid grid = scan.geometry.stored_grid;
  grid.shape[0] += grid.shape[0] / 2;
  Buffer<float> tiled_values(compute_voxel_count(grid.shape));
  for (std::size_t i = 0; i < tiled_values.size(); ++i)
    tiled_values[i] = scan.image.values[i % scan.image.values.size()];
  write_image(directory / "twice.nii", Image(1, grid.shape, tiled_values), {grid});
  const auto predict_mask = [&](const std::string& extra_flags) {
    EXPECT_EQ(run_command("nnunet_predict -m model -i twice.nii -o mask.nii " + extra_flags), 0) << output;
    return read_mask_file(directory / "mask.nii");
  };
  const Mask unprocessed_mask = predict_mask("");
  const Postprocessing steps{{{.labels = {1, 2}}, true}};
  Mask expected = unprocessed_mask;
  postprocess_mask(expected, steps);
  ASSERT_NE(expected, unprocessed_mask);
  write_postprocessing(model_directory / "postprocessing.pkl", steps);
  EXPECT_EQ(predict_mask(""), unprocessed_mask);
  EXPECT_EQ(predict_mask("--postprocessing model/postprocessing.pkl"), expected);
  write_postprocessing(model_directory / kDefaultPostprocessingFile, steps);
  EXPECT_EQ(predict_mask("--postprocessing none"), unprocessed_mask);
  EXPECT_EQ(predict_mask(""), expected);
  const Json record = read_json(directory / "mask_prediction.json");
  EXPECT_EQ(record["largest_components"], Json::parse("[[1, 2]]"));
  EXPECT_EQ(record["cases"]["twice"], "predicted");
  ASSERT_COMMAND_SUCCEEDS(
      "nnunet_export_model_to_zip -d 1 -f 0 -o model.zip && nnunet_predict -m model.zip -i twice.nii -o "
      "zip.nii");
  EXPECT_EQ(read_mask_file(directory / "zip.nii"), expected);
}

TEST_F(PredictCommand, PngModelIgnoresInputSpacing) {
  train_model({.case_count = 5, .test_case_count = 1, .shape = {1, 48, 48}, .file_extension = ".png"});
  const Scan scan = read_scan({}, {}, std::array{raw_directory / "imagesTs/phantom_005_0000.png"}, 1);
  write_image(directory / "fine.nii", scan.image, {{.shape = scan.image.shape, .spacing = {2, 0.2, 0.2}}});
  ASSERT_COMMAND_SUCCEEDS(
      "nnunet_predict -m model -i nnUNet_raw/*/imagesTs -o out && nnunet_predict -m model -i fine.nii -o "
      "out");
  EXPECT_EQ(read_mask_file(directory / "out/fine.png"), read_mask_file(directory / "out/phantom_005.png"));
}

TEST_F(Shell, RunCommandTrainsModelFromRawDataset) {
  write_phantom_dataset(directory / "my scans", {.case_count = 6, .test_case_count = 1});
  write_file(directory / "narrow.yaml", "base_features: 8\n3d: {max_features: 16}\n");
  const std::string command =
      "nnunet_run 'my scans' -pl narrow.yaml --time 10m --set seed=0 epochs=6 iterations=40 warmup_epochs=1";
  ASSERT_COMMAND_SUCCEEDS(command);
  const fs::path job_directory = directory / "nnunet_my scans";
  EXPECT_GT(read_json(job_directory / "model/fold_0/validation/summary.json")["foreground_mean"]["Dice"],
            0.9);
  EXPECT_THAT(as_string_view(read_file(job_directory / "report.html")), HasSubstr("my scans"));
  EXPECT_TRUE(fs::exists(job_directory / "model" / kDefaultPostprocessingFile));
  EXPECT_EQ(read_json(job_directory / "model/fold_0/recipe.json")["time"], "10m");
  EXPECT_THAT(list_directory(directory / "my scans"), testing::SizeIs(5));
  EXPECT_COMMAND_FAILS(command, "--c continues it");
  ASSERT_COMMAND_SUCCEEDS(command + " --c");
  ASSERT_COMMAND_SUCCEEDS(
      "mv nnunet_my* moved && nnunet_predict -m moved/model -i my*/imagesTs/*.nii.gz -o mask.nii.gz");
  EXPECT_COMMAND_FAILS("nnunet_make_phantoms others && nnunet_run others -o moved --c",
                       "holds another dataset");
  EXPECT_COMMAND_FAILS("nnunet_run moved", "it has no dataset.json");
}

}  // namespace
}  // namespace nnunet
