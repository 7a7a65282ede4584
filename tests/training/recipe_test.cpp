// Tests the behavior of the trainer presets, and the selection of mirror axes.
#include <set>

#include "base/text.h"
#include "helpers/helpers.h"
#include "models/trainer_names.h"
#include "planning/presets.h"
#include "training/experiment.h"
#include "training/patch_stages.h"
#include "training/schedule.h"

namespace nnunet {
namespace {

using testing::ElementsAre;

class Recipes : public testing::Test {
 protected:
  static ModelDescription prepare_model(const Workspace& workspace) {
    prepare_phantoms(workspace, {.case_count = 5, .shape = {6, 24, 24}, .relative_variation = 0});
    const Plans plans = Plans::find(workspace.preprocessed_directory / kPhantomDatasetName, "nnUNetPlans");
    return {plans,
            DatasetDescription::read(workspace.preprocessed_directory / kPhantomDatasetName / "dataset.json"),
            plans.get_configuration("3d_fullres")};
  }

  // Returns the observable behavior of the recipe `name`, with one JSON key per aspect. Each aspect is
  // measured with the other aspects at their defaults.
  Json observe_behavior(const std::string& name) const {
    const Recipe recipe = Recipe::load(name);
    Json behavior{{"epochs", recipe.epochs},
                  {"mirroring", select_mirror_axes({}, model, recipe)},
                  {"rate", recipe.optimizer.learning_rate},
                  {"patch size", recipe.progressive_patch_size},
                  {"kind of run", {recipe.benchmark, recipe.dummy_data}},
                  {"schedule", std::round(1e6 * compute_learning_rate(recipe, {}, recipe.epochs / 4) /
                                          recipe.optimizer.learning_rate)}};

    const BatchConfig training_batch_config = make_training_batch_config(model, recipe, {});
    const BatchConfig validation_batch_config = make_validation_batch_config(model, recipe);
    BatchConfig default_sampling_config = training_batch_config;
    default_sampling_config.use_probabilistic_oversampling = false;
    default_sampling_config.foreground_fraction = default_recipe.foreground_fraction;
    Buffer<float> image(compute_voxel_count(training_batch_config.patch_config.patch_size));
    Buffer<Label> labels(image.size());
    for (int step = 0; step < 30; ++step) {
      render_patch(cases, training_batch_config.patch_config,
                   sample_patch_params(cases, default_sampling_config, step, 0), image.data(), labels.data());
      behavior["images"].push_back(compute_digest(as_byte_view(image)));
      behavior["labels"].push_back(compute_digest(as_byte_view(labels)));
      behavior["sampling"].push_back(sample_patch_params(cases, validation_batch_config, step, 0).crop.begin);
    }

    const TrainingConfig recipe_config = make_training_config(model, recipe);
    behavior["network"] = recipe_config.network.weight_count;
    TrainingConfig training_config = make_training_config(model, default_recipe);
    const BatchConfig default_batch_config = make_validation_batch_config(model, default_recipe);
    const auto loader = make_loader({}, cases, default_batch_config, {0, 1});
    const BatchView batch = loader->get_next_batch().view;
    const auto train_and_hash_weights = [&] {
      const auto session = make_training_session({.device = "cpu"}, training_config,
                                                 {training_config.network.make_initial_weights(0)});
      for (int step = 0; step < 2; ++step) session->run_training_step(batch, 0.01);
      return compute_digest(as_byte_view(session->get_state().weights));
    };
    training_config.optimizer = recipe_config.optimizer;
    behavior["optimiser"] = train_and_hash_weights();
    training_config.optimizer = default_recipe.optimizer;
    training_config.loss = recipe_config.loss;
    training_config.head_weights = recipe_config.head_weights;
    behavior["loss"] = train_and_hash_weights();
    return behavior;
  }

  static ModelDescription append_stage(ModelDescription model) {
    // Add a fourth stage, since deep supervision has an effect only with more than two heads.
    model.configuration.architecture.stages.push_back(model.configuration.architecture.stages.back());
    return model;
  }

  TemporaryDirectory directory;
  ModelDescription model = append_stage(prepare_model(directory.get_workspace()));
  CaseStore store{directory.get_workspace().preprocessed_directory / kPhantomDatasetName /
                  "nnUNetPlans_3d_fullres"};
  TrainingSet cases{store, store.list_case_names(), 1, model.dataset.labels, {}, 1 << 30};
  Recipe default_recipe = Recipe::load("nnUNetTrainer");
};

TEST_F(Recipes, EachPresetChangesOnlyExpectedAspects) {
  struct Expectation {
    std::string name, baseline_name;
    std::set<std::string> expected_aspects;
  };
  const std::vector<Expectation> expectations{
      {"Benchmark_5epochs", "", {"epochs", "schedule", "kind of run"}},
      {"Benchmark_5epochs_noDataLoading", "Benchmark_5epochs", {"kind of run"}},
      {"NoDA", "", {"images", "labels", "mirroring"}},
      {"DA5", "", {"images", "labels"}},
      {"DA5Segord0", "DA5", {"labels"}},
      {"DA5ord0", "DA5Segord0", {"images"}},
      {"_DASegOrd0", "", {"labels"}},
      {"_DASegOrd0_NoMirroring", "_DASegOrd0", {"mirroring"}},
      {"_noDummy2DDA", "", {"images", "labels"}},
      {"NoMirroring", "", {"mirroring"}},
      {"_onlyMirror01", "", {"mirroring"}},
      {"_onlyMirror01_1500ep", "_onlyMirror01", {"epochs"}},
      {"_onlyMirror01_DASegOrd0", "_onlyMirror01", {"labels"}},
      {"_onlyMirror01_DA5", "DA5", {"mirroring"}},
      {"_onlyMirror01_noSmooth", "_onlyMirror01", {"loss"}},
      {"_PGPS", "", {"patch size"}},
      {"_DASegOrd0_NoMirroring_PGPS", "_DASegOrd0_NoMirroring", {"patch size"}},
      {"_warmup", "", {"schedule"}},
      {"CosAnneal", "", {"schedule"}},
      {"Adam", "", {"optimiser"}},
      {"VanillaAdam", "Adam", {"optimiser"}},
      {"Adan", "Adam", {"optimiser"}},
      {"Adam1en3", "Adam", {"rate"}},
      {"Adam3en4", "Adam1en3", {"rate"}},
      {"VanillaAdam1en3", "VanillaAdam", {"rate"}},
      {"VanillaAdam3en4", "VanillaAdam1en3", {"rate"}},
      {"Adan1en1", "Adan", {"rate"}},
      {"Adan1en3", "Adan1en1", {"rate"}},
      {"Adan3en4", "Adan1en3", {"rate"}},
      {"AdanCosAnneal", "Adan", {"schedule"}},
      {"DiceLoss", "", {"loss"}},
      {"CELoss", "", {"loss"}},
      {"DiceCELoss_noSmooth", "", {"loss"}},
      {"Topk10Loss", "CELoss", {"loss"}},
      {"Topk10LossLS01", "Topk10Loss", {"loss"}},
      {"DiceTopK10Loss", "", {"loss"}},
      {"NoDeepSupervision", "", {"loss"}},
      {"BN", "", {"network"}},
      {"_probabilisticOversampling", "", {"sampling"}},
      {"_probabilisticOversampling_033", "", {"sampling"}},
      {"_probabilisticOversampling_010", "_probabilisticOversampling_033", {"sampling"}},
      {"fast", "", {"images", "labels", "mirroring", "optimiser", "rate", "sampling", "schedule"}}};
  // The default is the baseline, and tests/commands/primus_test.cpp covers the four sizes of Primus.
  EXPECT_EQ(expectations.size() + 1 + 4, list_preset_names("trainers").size());
  model.configuration.patch_size = {4, 16, 16};
  std::map<std::string, Json> behaviors{{"", observe_behavior("nnUNetTrainer")}};
  for (const auto& [name, baseline_name, expected_aspects] : expectations) {
    behaviors[name] = observe_behavior(name == "fast" ? name : "nnUNetTrainer" + name);
    std::set<std::string> changed_aspects;
    for (const std::string& aspect : list_json_keys(behaviors[name])) {
      if (behaviors[name][aspect] != behaviors.at(baseline_name)[aspect]) changed_aspects.insert(aspect);
    }
    EXPECT_EQ(changed_aspects, expected_aspects) << name;
  }
}

TEST(TrainerNames, MemoryVariantsEqualTheirBaseRecipes) {
  for (const auto& [suffix, base_suffix, epoch_count] :
       std::vector<std::tuple<std::string, std::string, int>>{
           {"_SV", "", 1000},
           {"_chunkedLoss_5epochs", "", 5},
           {"_2epochs", "", 2},
           {"_PGPS_2700epochs", "_PGPS", 2700},
           {"_2000epochs_NoMirroring_SV", "NoMirroring", 2000},
           {"_onlyMirror01_SV_noSmooth", "_onlyMirror01_noSmooth", 1000},
           {"_DASegOrd0_NoMirroring_5000epochs_SV", "_DASegOrd0_NoMirroring", 5000},
           {"_DASegOrd0_NoMirroring_PGPS_5400epochs_SV", "_DASegOrd0_NoMirroring_PGPS", 5400}}) {
    EXPECT_EQ(
        Recipe::load("nnUNetTrainer" + suffix).json,
        Recipe::load("nnUNetTrainer" + base_suffix, std::array{fmt::format("epochs={}", epoch_count)}).json)
        << suffix;
    EXPECT_TRUE(is_known_trainer("nnUNetTrainer" + suffix)) << suffix;
  }
  EXPECT_EQ(get_nnunet_trainer_name("nnUNetTrainer_PGPS", Recipe::load("nnUNetTrainer_PGPS")),
            "nnUNetTrainer");
  EXPECT_ERROR(Recipe::load("PretrainedTrainer_150ep"), "nnssl");
}

TEST(PatchStages, GrowShortestAxisAndFollowEpochsOrTime) {
  Configuration configuration{.patch_size = {40, 56, 40}};
  configuration.architecture.stages.assign(3, {.stride = {2, 2, 2}});
  const std::vector<Shape> sizes = list_stage_patch_sizes(configuration);
  ASSERT_EQ(sizes.size(), 15);
  EXPECT_THAT(std::span(sizes).first(3), ElementsAre(Shape{8, 8, 8}, Shape{16, 8, 8}, Shape{16, 16, 8}));
  EXPECT_THAT(std::span(sizes).last(2), ElementsAre(Shape{40, 48, 40}, Shape{40, 56, 40}));
  const StageSchedule schedule{15, 1000};
  EXPECT_EQ(schedule.get_first_epoch(14), 934);
  EXPECT_EQ(schedule.get_stage(933), 13);
  EXPECT_EQ(schedule.get_stage(934), 14);
  EXPECT_EQ(schedule.get_stage(3, 0.5), 7);
  EXPECT_EQ(schedule.get_stage(3, 1), 14);
}

TEST_F(Recipes, ExcludesLeftRightMirrorAxisForPairedLabels) {
  model.dataset.labels.names = {"background", "kidney left", "kidney right"};
  EXPECT_THAT(select_mirror_axes({}, model, default_recipe), ElementsAre(0, 1));
  model.plans.transpose = {{2, 0, 1}};
  EXPECT_THAT(select_mirror_axes({}, model, default_recipe), ElementsAre(1, 2));
  default_recipe.mirror_left_right_pairs = true;
  EXPECT_THAT(select_mirror_axes({}, model, default_recipe), ElementsAre(0, 1, 2));
}

}  // namespace
}  // namespace nnunet
