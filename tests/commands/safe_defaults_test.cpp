// Tests the safeguards against wrong masks and lost training runs: wrong units, non-consecutive labels,
// signals, concurrent runs and a non-finite loss.
#include "commands/trained_model_fixture.h"
#include "training/experiment.h"

namespace nnunet {
namespace {

using testing::HasSubstr;

class SafeDefaults : public TrainedModelFixture {
 protected:
  static constexpr const char* kTrainCommand =
      "nnunet_train 1 3d_fullres 0 --iterations 5 --val_iterations 1 --seed 0 ";

  // Returns shell code that starts a 10000-epoch training in the background and waits until it logs epoch 1.
  static std::string make_background_training_command() {
    return fmt::format(
        "rm -f log; env --default-signal {} --epochs 10000 --overwrite >log & "
        "until grep -qs 'Epoch 1' log || ! kill -0 $!; do sleep 0.01; done; ",
        kTrainCommand);
  }

  Scan read_test_scan() const { return read_scan({}, {}, std::array{scan_file}, 1); }

  void edit_json(const fs::path& file, const std::function<void(Json&)>& modify_json) const {
    Json json = read_json(file);
    modify_json(json);
    write_json(file, json);
  }

  fs::path fold_directory = directory.get_workspace().results_directory / kPhantomDatasetName /
                            ModelName{"3d_fullres"}.get_directory_name() / "fold_0";
};

TEST_F(SafeDefaults, RejectsScanInWrongUnitsUnlessTrusted) {
  train_model({.case_count = 5, .test_case_count = 1, .channel_name = "CT"});
  edit_json(model_directory / "plans.json",
            [](Json& plans) { plans["foreground_intensity_properties_per_channel"]["0"]["min"] = -900; });
  Scan scaled_scan = read_test_scan();
  for (float& value : scaled_scan.image.values) value /= 250;
  write_image(directory / "scaled.nii", scaled_scan.image, scaled_scan.geometry);
  EXPECT_COMMAND_FAILS("nnunet_predict -m model -i scaled.nii -o a.nii",
                       "training foreground spanned -900 to");
  EXPECT_FALSE(fs::exists(directory / "a.nii"));
  ASSERT_COMMAND_SUCCEEDS("nnunet_predict -m model -i scaled.nii -o a.nii --trust_intensities");

  for (const double factor : {1000.0, 0.1}) {
    Grid grid = scaled_scan.geometry.stored_grid;
    grid.nifti_transforms.reset();
    for (double& spacing : grid.spacing) spacing *= factor;
    write_image(directory / "units.nii", scaled_scan.image, {grid});
    EXPECT_COMMAND_FAILS("nnunet_predict -m model -i units.nii -o b.nii --trust_intensities",
                         "the voxel spacing [");
  }
  ASSERT_COMMAND_SUCCEEDS(
      "nnunet_predict -m model -i units.nii -o b.nii --trust_intensities --trust_spacing");
}

TEST_F(SafeDefaults, PredictsNonConsecutiveLabelsAsDeclared) {
  write_phantom_dataset(directory / "set", {.case_count = 5, .test_case_count = 1, .shape = {8, 16, 16}});
  edit_json(directory / "set/dataset.json",
            [](Json& json) { json["labels"].update({{"dim", 100}, {"bright", 300}}); });
  for (const std::string label_directory : {"set/labelsTr", "set/labelsTs"}) {
    for (const std::string& name : list_directory(directory / label_directory)) {
      Mask mask = read_mask_file(directory / label_directory / name);
      for (Label& label : mask.values) label = std::array<Label, 3>{0, 100, 300}.at(label);
      write_mask(directory / label_directory / name, mask,
                 read_image_geometry({}, directory / label_directory / name));
    }
  }
  ASSERT_COMMAND_SUCCEEDS(
      "mkdir nnUNet_raw && mv set nnUNet_raw/Dataset001_Phantoms && nnunet_plan_and_preprocess -d 1 -c "
      "3d_fullres");
  ASSERT_COMMAND_SUCCEEDS(std::string(kTrainCommand) + "--epochs 8 --set optimizer.name=adamw");
  ASSERT_COMMAND_SUCCEEDS(
      "nnunet_predict -d 1 -c 3d_fullres -i nnUNet_raw/*/imagesTs -o out && nnunet_evaluate_folder "
      "nnUNet_raw/*/labelsTs out");
  const Mask mask = read_mask_file(directory / "out/phantom_005.nii.gz");
  EXPECT_EQ(std::set(mask.values.begin(), mask.values.end()), (std::set<Label>{0, 100, 300}));
  EXPECT_GT(read_json(directory / "out/summary.json")["foreground_mean"]["Dice"], 0.5);
  EXPECT_EQ(read_json(fold_directory.parent_path() / "dataset.json")["labels"]["bright"], 2);
}

TEST_F(SafeDefaults, SavesCheckpointOnSignalAndRejectsConcurrentRun) {
  prepare_phantoms(directory.get_workspace(), {.case_count = 5, .shape = {8, 16, 16}});
  for (const char* signal : {"INT", "TERM", "USR1"}) {
    EXPECT_EQ(run_command(make_background_training_command() + kTrainCommand + "--c; kill -" + signal +
                          " $!; wait $!"),
              75)
        << signal << output;
    EXPECT_THAT(output, HasSubstr("another process is training"));
    EXPECT_TRUE(fs::remove(fold_directory / "checkpoint_latest.pth")) << signal;
  }
}

TEST_F(SafeDefaults, ConcurrentFoldsUseSameSplits) {
  prepare_phantoms(directory.get_workspace(), {.case_count = 10, .shape = {8, 16, 16}});
  fs::remove(directory.get_workspace().preprocessed_directory / kPhantomDatasetName / "splits_final.json");
  ASSERT_COMMAND_SUCCEEDS(
      "seq 0 4 | xargs -P 5 -I FOLD nnunet_train 1 3d_fullres FOLD --epochs 1 --iterations 1 "
      "--val_iterations 1");
  ASSERT_COMMAND_SUCCEEDS("ls nnUNet_results/*/*/fold_?/validation | grep phantom | sort -u | wc -l");
  EXPECT_EQ(output, "10\n");
}

TEST_F(SafeDefaults, NonFiniteLossStopsTrainingAndKeepsFiniteCheckpoint) {
  prepare_phantoms(directory.get_workspace(), {.case_count = 5, .shape = {8, 16, 16}});
  EXPECT_COMMAND_FAILS(
      std::string(kTrainCommand) + "--epochs 200 --set optimizer.learning_rate=1000 optimizer.weight_decay=1",
      "on the cases phantom_");
  EXPECT_FALSE(fs::exists(fold_directory / "checkpoint_final.pth"));
  const CheckpointFile file(fold_directory / "checkpoint_latest.pth");
  const Buffer<float> weights = file.read_weights(
      read_preprocessed_model_description(
          {}, directory.get_workspace().preprocessed_directory / kPhantomDatasetName, {"3d_fullres"})
          .make_network(false));
  EXPECT_TRUE(std::ranges::all_of(weights, [](float value) { return std::isfinite(value); }));
}

}  // namespace
}  // namespace nnunet
