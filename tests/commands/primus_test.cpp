// Tests Primus on nnU-Net's reference model, and through the commands.
#include "backends/engine.h"
#include "commands/shell.h"
#include "dataset/cases.h"
#include "formats/npz.h"
#include "models/trained_model.h"

namespace nnunet {
namespace {

TEST(Primus, MatchesNnUNetLogits) {
  const fs::path directory = get_test_data_directory() / "reference-2.9/Dataset004_Hippocampus";
  if (!fs::exists(directory)) GTEST_SKIP() << "no test data in " << directory;
  const auto read_array = [&](const char* name) {
    const Bytes bytes = read_file(directory / "predicted/3d_primus" / name);
    return parse_npy(as_string_view(bytes)).to_buffer<float>();
  };
  const TrainedModel model =
      TrainedModel::open({directory / "models/nnUNet_PrimusV3S_Trainer__nnUNetPlans__3d_primus"});
  const Graph network = model.make_network();
  EXPECT_EQ(get_cpu_backend().find_unsupported_operation(network), "");
  const Buffer<float> input = read_array("input.npy");
  const auto session = make_inference_session({.device = "cpu"}, network, model.load_weights(0));
  const double difference = compute_max_difference(
      session->run(0, {input.data(), 1, 1, network.get_patch_size()}).get_host_values<float>(),
      read_array("logits.npy"));
  fmt::println("The logits differ by at most {:.1e}", difference);
  EXPECT_LT(difference, 1e-4);
}

TEST(Primus, PresetsHaveNnUNetSettings) {
  for (const auto& [size, width] : {std::pair{"S", 396}, {"B", 792}, {"M", 864}, {"L", 1056}}) {
    const Recipe recipe = Recipe::load(fmt::format("nnUNet_PrimusV3{}_Trainer", size));
    EXPECT_EQ(recipe.architecture.value_or(Architecture()).arguments.at("embed_dim"), width);
    EXPECT_EQ(recipe.optimizer.kind, OptimizerSettings::Kind::adamw);
    EXPECT_THAT(recipe.optimizer.betas, testing::ElementsAre(0.9, 0.98));
    EXPECT_EQ(recipe.schedule.warmup_epochs, 50);
  }
}

TEST(Primus, RejectsIncompatibleRecipes) {
  for (const std::string assignment : {"batch_norm=true", "progressive_patch_size=true"})
    EXPECT_ERROR(Recipe::load("nnUNet_PrimusV3B_Trainer", std::array{assignment}), "must be false");
  EXPECT_ERROR(Recipe::load("nnUNetTrainer", std::array{std::string("network=PrimusV3S")}),
               "cannot be overridden");
  EXPECT_ERROR(Recipe::load("nnUNet_PrimusV2S_Trainer"), "before V3");
  EXPECT_EQ(get_nnunet_trainer_name("custom", Recipe::load("nnUNet_PrimusV3L_Trainer_10epochs")),
            "nnUNet_PrimusV3L_Trainer");
}

TEST_F(Shell, PrimusTrainsResumesAndPredicts) {
  prepare_phantoms(directory.get_workspace(), {.case_count = 5, .shape = {8, 16, 16}});
  const std::string dataset = kPhantomDatasetName,
                    model =
                        "nnUNet_results/" + dataset + "/nnUNet_PrimusV3S_Trainer__nnUNetPlans__3d_fullres",
                    options = " 0 -tr nnUNet_PrimusV3S_Trainer -device cpu --iterations 1 --val_iterations 1";
  EXPECT_COMMAND_FAILS("nnunet_train " + dataset + " 2d" + options, "requires a 3D configuration");
  ASSERT_COMMAND_SUCCEEDS("nnunet_train " + dataset + " 3d_fullres" + options + " --epochs 1");
  ASSERT_COMMAND_SUCCEEDS("nnunet_train " + dataset + " 3d_fullres" + options + " --epochs 2 --c");
  EXPECT_THAT(output, testing::HasSubstr("Resuming at epoch 1"));
  ASSERT_COMMAND_SUCCEEDS(
      fmt::format("nnunet_predict -device cpu -i nnUNet_raw/{}/imagesTr -o out -m {}", dataset, model));
  const auto validation_masks = find_masks(directory / model / "fold_0/validation");
  ASSERT_THAT(validation_masks, testing::SizeIs(1));
  for (const auto& [name, file] : validation_masks)
    EXPECT_TRUE(read_mask_file(directory / "out" / file.filename()) == read_mask_file(file));
}

}  // namespace
}  // namespace nnunet
