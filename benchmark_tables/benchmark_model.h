// Shared by the benchmark programs: the options that select a model, and random input data.
#pragma once

#include <hwy/targets.h>

#include "base/random.h"
#include "benchmark/task.h"
#include "cli/command.h"
#include "training/experiment.h"

namespace nnunet {

struct BenchmarkModelOptions {
  fs::path preprocessed_directory;
  std::string plans_name = "nnUNetPlans", configuration = "3d_fullres", trainer = "nnUNetTrainer";
  std::optional<int> batch_size;
  bool use_avx2_only = false;

  explicit BenchmarkModelOptions(Command& command) {
    command.add_required_option("FOLDER", preprocessed_directory, "a folder with dataset.json and plans")
        .add_option("-p", plans_name, "plans")
        .add_option("-c", configuration, "configuration")
        .add_option("-tr", trainer, "trainer")
        .add_option("--batch", batch_size, "patches at once")
        .add_option("--avx2", use_avx2_only, "use no wider vectors than AVX2");
  }

  ModelDescription read_model() const {
    if (use_avx2_only) hwy::DisableTargets(HWY_AVX2 - 1);
    const Plans plans = Plans::find(preprocessed_directory, plans_name);
    ModelDescription description{plans, DatasetDescription::read(preprocessed_directory / "dataset.json"),
                                 plans.get_configuration(configuration, Recipe::load(trainer).architecture)};
    description.configuration.batch_size = batch_size.value_or(description.configuration.batch_size);
    return description;
  }

  TrainingConfig read_training_config() const {
    return make_training_config(read_model(), Recipe::load(trainer));
  }
};

inline Buffer<float> make_random_values(Index value_count) {
  Random random{1};
  Buffer<float> values(value_count);
  for (float& value : values) value = static_cast<float>(random.uniform(-1.7, 1.7));
  return values;
}

inline std::unique_ptr<BatchLoader> make_noise_loader(const EngineOptions& engine,
                                                      const TrainingConfig& training_config) {
  return make_dummy_loader({{.patch_size = training_config.get_patch_size(),
                             .channel_count = training_config.network.get_input_channel_count()},
                            training_config.batch_size},
                           training_config.loss.labels.label_count, engine.get_device());
}

}  // namespace nnunet
