// Tests writing, converting, exporting and relabelling .safetensors checkpoints, and progressive patch size.
#include "commands/trained_model_fixture.h"
#include "evaluate/postprocess.h"
#include "formats/safetensors.h"
#include "models/trained_model.h"

namespace nnunet {
namespace {

using testing::HasSubstr;

class CheckpointFormats : public TrainedModelFixture {
 protected:
  Mask predict_mask(const std::string& model) {
    EXPECT_EQ(run_command(fmt::format("nnunet_predict -m {} -i '{}' -o mask.nii.gz --overwrite", model,
                                      scan_file.string())),
              0)
        << output;
    return read_mask_file(directory / "mask.nii.gz");
  }
};

TEST_F(CheckpointFormats, ConversionIsLosslessAndKeepsConflictingFiles) {
  train_model();
  const fs::path fold_directory = model_directory / "fold_0";
  const std::string expected_hash = compute_content_sha256(
                        *open_checkpoint_source(fold_directory / "checkpoint_final.pth")),
                    convert = "nnunet_convert_checkpoints_to_safetensors -i nnUNet_results";
  const Mask expected_mask = predict_mask("model");
  write_file(fold_directory / "checkpoint_final.safetensors", "other contents");
  EXPECT_COMMAND_FAILS(convert, "checkpoint_final.safetensors");
  EXPECT_TRUE(fs::exists(fold_directory / "checkpoint_final.pth"));
  ASSERT_COMMAND_SUCCEEDS(
      convert + " --overwrite --keep_pth && test -e model/fold_0/checkpoint_final.pth && " + convert);
  EXPECT_FALSE(fs::exists(fold_directory / "checkpoint_final.pth"));
  EXPECT_EQ(compute_content_sha256(SafetensorsReader(fold_directory / "checkpoint_final.safetensors")),
            expected_hash);
  EXPECT_EQ(predict_mask("model"), expected_mask);
  EXPECT_COMMAND_FAILS("nnunet_train 1 3d_fullres 0", "already contains a training run");
  ASSERT_COMMAND_SUCCEEDS("nnunet_train 1 3d_fullres 0 --val --val_best && nnunet_report -m model");
}

TEST_F(CheckpointFormats, ExportRemovesCaseNames) {
  train_model();
  {
    const auto source = open_checkpoint_source(model_directory / "fold_0/checkpoint_final.pth");
    ObjectStore objects;
    const PickleValue &names = objects.add_json({"patient_name"}),
                      &init_args = source->get_root().at("init_args");
    const PickleValue& dataset_json = objects.set_entry(init_args.at("dataset_json"), "dataset", names);
    write_safetensors(model_directory / "fold_0/checkpoint_final.safetensors",
                      objects.set_entry(objects.set_entry(source->get_root(), "cases", names), "init_args",
                                        objects.set_entry(init_args, "dataset_json", dataset_json)),
                      *source);
  }
  ASSERT_COMMAND_SUCCEEDS(
      "rm model/fold_0/*.pth && nnunet_export_model_to_zip -d 1 -c 3d_fullres -f 0 -o model.zip");
  EXPECT_FALSE(as_string_view(read_file(directory / "model.zip")).contains("patient_name"));
  EXPECT_EQ(predict_mask("model.zip"), predict_mask("model"));
}

TEST_F(CheckpointFormats, ReordersLabelsAndPostprocessing) {
  train_model();
  Json labels = read_json(model_directory / "dataset.json")["labels"];
  const auto swap_label = [](int label) { return label == 1 ? 2 : label == 2 ? 1 : label; };
  for (Json& value : labels) value = swap_label(value);
  write_json(directory / "labels.json", labels);
  write_postprocessing(model_directory / kDefaultPostprocessingFile, {{{.labels = {1}}}});
  Mask expected_mask = predict_mask("model");
  ASSERT_THAT(expected_mask.values, testing::IsSupersetOf({1, 2}));
  for (Label& label : expected_mask.values) label = static_cast<Label>(swap_label(label));
  const std::string reorder = "nnunet_reorder_labels -i model -l labels.json -o ";
  ASSERT_COMMAND_SUCCEEDS(reorder + "new/model/");
  EXPECT_EQ(predict_mask("new/model"), expected_mask);
  EXPECT_THAT(read_postprocessing(directory / "new/model" / kDefaultPostprocessingFile,
                                  {.declared_values = {0, 1, 2}})
                  .at(0)
                  .target.labels,
              testing::ElementsAre(2));
  EXPECT_COMMAND_FAILS(reorder + "new/model", "not an empty directory");
  write_json(directory / "labels.json", {{"background", 0}, {"other", 1}});
  EXPECT_COMMAND_FAILS(reorder + "other", "expected the model's");
  EXPECT_FALSE(fs::exists(directory / "other"));
}

TEST_F(CheckpointFormats, ProgressivePatchSizeResumesExactlyFromSafetensors) {
  prepare_phantoms(directory.get_workspace(),
                   {.case_count = 5, .shape = {8, 16, 16}, .relative_variation = 0});
  const std::string
      train = "nnunet_train 1 3d_fullres 0 -tr nnUNetTrainer_PGPS ",
      fold = "nnUNet_results/Dataset001_Phantoms/nnUNetTrainer_PGPS__nnUNetPlans__3d_fullres/fold_0/";
  ASSERT_COMMAND_SUCCEEDS(train +
                          "--epochs 20 --iterations 2 --val_iterations 1 --seed 1 --set "
                          "checkpoint_format=safetensors checkpoint_epochs=7");
  const std::size_t last_stage_offset = output.rfind("Patch size 8x16x16");
  ASSERT_NE(last_stage_offset, std::string::npos) << output;
  EXPECT_THAT(output, HasSubstr("Patch size 2x4x4"));
  EXPECT_GT(output.find("New best"), last_stage_offset);
  EXPECT_TRUE(fs::exists(directory / fold / "checkpoint_best.safetensors"));
  const Buffer<float> expected_weights = TrainedModel::open({directory / fold}).load_weights(0);
  ASSERT_COMMAND_SUCCEEDS(
      fmt::format("(cd {} && rm checkpoint_final.* checkpoint_best.* && mv checkpoint_epoch_7.safetensors "
                  "checkpoint_latest.safetensors) && {} --c",
                  fold, train));
  EXPECT_THAT(output, HasSubstr("Resuming at epoch 7"));
  EXPECT_TRUE(TrainedModel::open({directory / fold}).load_weights(0) == expected_weights);
}

}  // namespace
}  // namespace nnunet
