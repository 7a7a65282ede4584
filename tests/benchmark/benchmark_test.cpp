// Tests benchmark tasks, sweep statistics and the bottleneck diagnosis.
#include "benchmark/sweep.h"
#include "benchmark/task.h"
#include "helpers/helpers.h"
#include "training/summary.h"

namespace nnunet {
namespace {

TEST(BenchmarkTask, PlansMatchRealDatasets) {
  SKIP_WITHOUT_TEST_DATA();
  for (const auto& [task_name, dataset_directory] : {std::pair{"Heart", "msd02_heart"},
                                                     {"Liver", "msd03_liver"},
                                                     {"Hippocampus", "msd04_hippocampus"},
                                                     {"Prostate", "msd05_prostate"}}) {
    for (const char* configuration : {"2d", "3d_fullres"}) {
      const ModelDescription actual = BenchmarkTask(task_name).plan_model(configuration),
                             expected = read_preprocessed_model_description(
                                 {}, get_test_data_directory() / "planner" / dataset_directory,
                                 {configuration});
      EXPECT_EQ(actual.configuration.patch_size, expected.configuration.patch_size) << task_name;
      EXPECT_EQ(actual.configuration.batch_size, expected.configuration.batch_size) << task_name;
      EXPECT_EQ(to_json(actual.configuration.architecture), to_json(expected.configuration.architecture))
          << task_name;
      EXPECT_EQ(actual.make_network(false).weight_count, expected.make_network(false).weight_count)
          << task_name;
    }
  }
}

TEST(Sweep, ComputesThroughputAndLatencyStatistics) {
  const Json statistics = compute_sweep_statistics({{1, 1}, {0.25, 0.75}}, 4);
  EXPECT_EQ(statistics["images_per_second"], 6);
  EXPECT_NEAR(statistics["variation"], std::sqrt(8.0) / 6, 1e-12);
  EXPECT_EQ(statistics["mean_ms"], 750);
  EXPECT_EQ(statistics["p90_ms"], 1000);
}

// Trains on one thread, so that data loading cannot overlap with the network. In each test case, one cost
// exceeds the others many times over.
std::string measure_bottleneck(Index feature_count, const Shape& patch_size,
                               const std::vector<std::string>& recipe_overrides) {
  const TemporaryDirectory directory;
  ModelDescription model = BenchmarkTask("Hippocampus").plan_model("3d_fullres");
  const FoldCases cases = write_phantom_cases(directory.get_path(), model);
  model.configuration.patch_size = patch_size;
  model.configuration.architecture.stages = {{feature_count, {1, 3, 3}, {1, 1, 1}, 1, 1},
                                             {feature_count, {1, 3, 3}, {1, 2, 2}, 1, 1}};
  Recipe recipe = Recipe::load("nnUNetTrainer", recipe_overrides);
  std::tie(recipe.epochs, recipe.iterations, recipe.val_iterations) = std::tuple(2, 12, 1);
  EpochTimes times;
  const Context context{.thread_count = 1};
  context.run([&] {
    const TrainingConfig training_config = make_training_config(model, recipe);
    const auto session = make_training_session({.device = "cpu"}, training_config,
                                               {training_config.network.make_initial_weights(0)});
    const DataLoaders data_loaders(context, model, recipe, &cases, {.cache_bytes = 1 << 30});
    TrainingPosition position;
    run_training_loop(context, recipe, data_loaders.get_training_data(), *session, position,
                      std::array{TrainingObserver{
                          .on_epoch_end = [&](const EpochReport& report) { times = report.times; }}});
  });
  return diagnose_bottleneck(times).bottleneck;
}

TEST(Benchmark, ReportsBottleneck) {
  EXPECT_EQ(measure_bottleneck(96, {8, 16, 16}, {}), "device");
  EXPECT_EQ(measure_bottleneck(4, {8, 16, 16},
                               {"augmentation.order=[median]",
                                "augmentation.effects.median={chance: 1, per_channel: 1, range: [6, 6]}"}),
            "augmentation");
  EXPECT_EQ(measure_bottleneck(4, {8, 4, 4}, {"data.cache=false", "augmentation.enabled=false"}), "disk");
}

}  // namespace
}  // namespace nnunet
