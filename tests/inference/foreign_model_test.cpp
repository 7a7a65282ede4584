// Tests of loading checkpoints and model directories that other programs wrote.
#include "helpers/legacy_pth.h"
#include "helpers/untrained_model.h"
#include "models/trainer_names.h"
#include "planning/presets.h"
#include "training/history.h"

namespace nnunet {
namespace {

using namespace std::string_literals;

class ForeignModel : public testing::Test {
 protected:
  Buffer<float> load_weights() const { return TrainedModel::open({model.get_directory()}).load_weights(0); }

  // Writes the network's tensors, and one more for each of `extra_names`.
  void write_with_extra_tensors(const std::vector<std::string>& extra_names) const {
    const Graph network = model.read_description().make_network(false);
    PthWriter pth;
    pth.open_dict().write_value("trainer_name").write_value("nnUNetTrainer");
    pth.write_value("init_args")
        .write_value({{"configuration", "3d_fullres"}})
        .write_value("network_weights")
        .open_dict();
    for (const Parameter& parameter : network.parameters) {
      pth.write_value(parameter.name);
      pth.write_tensor(
          {{}, parameter.shape, as_byte_view(std::span(weights).subspan(parameter.offset, parameter.size))});
    }
    for (const std::string& name : extra_names) {
      pth.write_value(name);
      pth.write_tensor({{}, {2}, as_byte_view(std::span(weights).first(2))});
    }
    pth.close_dict().close_dict();
    pth.save(checkpoint);
  }

  // Inserts `entry`, the pickle opcodes of one key and value, at the start of the checkpoint's dictionary.
  void prepend_entry(const std::string& entry) const {
    const ZipReader original_archive(checkpoint);
    ZipWriter archive(checkpoint, false);
    const std::string pickle =
        std::string(as_string_view(original_archive.read("archive/data.pkl"))).insert(4, entry);
    archive.add_buffers("archive/data.pkl", {pickle});
    for (const std::string& name : original_archive.list_entry_names()) {
      if (name != "archive/data.pkl") archive.copy_entry(name, original_archive, name);
    }
    archive.commit();
  }

  TemporaryDirectory directory;
  UntrainedModel model{directory.get_workspace()};
  Buffer<float> weights = model.write_fold(0, 1);
  fs::path checkpoint = model.get_checkpoint(0);
};

std::string encode_text(const std::string& text) {
  return "X" + std::string(as_byte_view(std::array{static_cast<std::uint32_t>(text.size())})) + text;
}

// Encodes a "logging" entry as pickle protocol 2 writes lists of numpy.float32: every object is memoized, and
// bytes are encoded as text.
std::string encode_numpy_history(int epoch_count, int class_count) {
  std::uint32_t memo_key = 4;
  const auto emit_memo_put = [&] { return "r" + std::string(as_byte_view(std::array{memo_key++})); };
  std::string pickle = encode_text("logging") + "}(" + encode_text("globals") +
                       "(cnumpy.core.multiarray\nscalar\nq\0cnumpy\ndtype\n"s + encode_text("f4") +
                       "\x89\x88\x87R(K\3" + encode_text("<") + "tbq\1c_codecs\nencode\nq\2" +
                       encode_text("latin1") + "q\3t" + encode_text("dice_per_class_or_region") + "](";
  const std::string one_half = "h\0h\1h\2"s + encode_text("\0\0\0\x3f"s);
  for (int epoch = 0; epoch < epoch_count; ++epoch) {
    pickle += "](";
    for (int i = 0; i < class_count; ++i) {
      pickle += one_half;
      for (const char* instructions : {"", "h\3\x86", "R", "\x86", "R"})
        pickle.append(instructions).append(emit_memo_put());
    }
    pickle += "e";
  }
  return pickle + "eu";
}

TEST_F(ForeignModel, LoadsLongNumpyHistory) {
  prepend_entry(encode_numpy_history(4000, 117));
  const TrainedModel trained_model = TrainedModel::open({model.get_directory()});
  EXPECT_EQ(trained_model.load_weights(0), weights);
  EXPECT_TRUE(trained_model.first_checkpoint.get_metadata().logging.empty());
  const Json dice = CheckpointFile(checkpoint).get_metadata().logging["dice_per_class_or_region"];
  ASSERT_EQ(dice.size(), 4000);
  EXPECT_EQ(dice.back(), Json(std::vector(117, 0.5)));
}

TEST_F(ForeignModel, RoundTripsHistoryWithManyLabels) {
  EpochResult epoch;
  epoch.class_dice.assign(1000, 0.25);
  model.write_fold(0, 1, {.trainer_name = "nnUNetTrainer", .logging = history_to_json(History(4100, epoch))});
  const History history = history_from_json(CheckpointFile(checkpoint).get_metadata().logging);
  ASSERT_EQ(history.size(), 4100);
  EXPECT_EQ(history.back().class_dice, epoch.class_dice);
}

TEST_F(ForeignModel, SkipsUnknownEntries) {
  prepend_entry(encode_text("random_state") + "\x8a\x10" + std::string(16, '\x7f'));  // a 128-bit integer
  EXPECT_EQ(load_weights(), weights);
}

TEST_F(ForeignModel, RejectsExponentiallyLargeHistoryOnlyWhenDecoded) {
  std::string entry = encode_text("logging") + "}" + encode_text("lrs") + "](]q\0"s;
  for (int i = 0; i < 50; ++i) entry += "h\0\x86q\0"s;
  prepend_entry(entry + "es");
  EXPECT_EQ(load_weights(), weights);
  EXPECT_ERROR(CheckpointFile(checkpoint).get_metadata(), "too many values");
}

TEST_F(ForeignModel, LoadsLegacyFormat) {
  const std::string legacy_bytes = convert_to_legacy_pth(checkpoint);
  write_file(checkpoint, legacy_bytes);
  EXPECT_EQ(load_weights(), weights);
  EXPECT_EQ(CheckpointFile(checkpoint)
                .read_optimizer_state(model.read_description().make_network(false), {})
                .slots.at(0),
            weights);
  for (const std::size_t size : {std::size_t{40}, std::size_t{1000}, legacy_bytes.size() - 1}) {
    write_file(checkpoint, legacy_bytes.substr(0, size));
    EXPECT_ERROR(load_weights(), "cut short");
  }
}

TEST_F(ForeignModel, AcceptsExtraHeadsButNotOtherLayers) {
  write_with_extra_tensors(
      {"decoder.seg_layers.9.weight", "classification_head.1.running_mean", "decoder.auxHead.bias"});
  EXPECT_EQ(load_weights(), weights);
  for (const std::string name :
       {"encoder.stages.0.0.convs.0.nonlin.weight", "decoder.stages.0.convs.7.conv.weight",
        "decoder.attention_heads.0.weight", "bottleneck.fc.weight", "decoder.encoder.scale"}) {
    write_with_extra_tensors({name});
    EXPECT_ERROR(load_weights(), name);
  }
}

TEST_F(ForeignModel, AcceptsUnusedKeysOfDatasetJson) {
  Json dataset = read_json(model.get_directory() / "dataset.json");
  dataset.update({{"numTraining", 0}, {"overwrite_image_reader_writer", "InHouseIO"}});
  write_json(model.get_directory() / "dataset.json", dataset);
  EXPECT_EQ(load_weights(), weights);
  EXPECT_ERROR(DatasetDescription(dataset).get_reader(), "InHouseIO");
}

TEST_F(ForeignModel, RejectsUnknownTrainerInAnyFoldUnlessTrusted) {
  const Buffer<float> expected = model.write_fold(1, 2, {"nnUNetTrainer_GroupNorm"});
  EXPECT_ERROR(TrainedModel::open({model.get_directory(), {"1"}}), "`trust_trainer`");
  EXPECT_ERROR(TrainedModel::open({model.get_directory()}).load_weights(1), "nnUNetTrainer_GroupNorm");
  EXPECT_EQ(TrainedModel::open({.path = model.get_directory(), .trust_trainer = true}).load_weights(1),
            expected);
}

TEST(TrainerNames, AcceptsPresetsAndKnownSuffixesOnly) {
  for (const std::string& preset : list_preset_names("trainers")) {
    const std::string name = get_nnunet_trainer_name(preset, Recipe::load(preset));
    EXPECT_TRUE(is_known_trainer(name) || find_trainer_architecture(name)) << preset;
  }
  for (const char* name : {"nnUNetTrainer_4000epochs_NoMirroring", "nnUNetTrainerDA5_2000epochs",
                           "nnUNetTrainer_1epoch", "nnUNetTrainerDiceCELoss_noSmooth_300epochs_onlyMirror12",
                           "nnUNetTrainerAdamW_lr1en4", "nnUNetTrainer_PGPS_2700epochs"})
    EXPECT_TRUE(is_known_trainer(name)) << name;
  for (const char* name :
       {"", "MyTrainer", "nnUNetTrainerGN", "nnUNetTrainer_ReLU_250epochs", "nnUNetTrainerNoMirroringMish",
        "nnUNetTrainerUMambaBot", "nnUNet_Primus_S_Trainer", "nnUNetTrainer_epochs"})
    EXPECT_FALSE(is_known_trainer(name)) << name;
}

}  // namespace
}  // namespace nnunet
