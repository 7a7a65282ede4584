// Models with random weights, for tests that need a model's files but not its accuracy.
#pragma once

#include "helpers/helpers.h"
#include "models/trained_model.h"

namespace nnunet {

class UntrainedModel {
 public:
  explicit UntrainedModel(const Workspace& workspace,
                          const PhantomOptions& options = {.case_count = 5, .shape = {8, 16, 16}})
      : directory_(workspace.results_directory / kPhantomDatasetName /
                   ModelName{"3d_fullres"}.get_directory_name()) {
    prepare_phantoms(workspace, options);
    copy_file_atomically(workspace.preprocessed_directory / kPhantomDatasetName / "nnUNetPlans.json",
                         directory_ / "plans.json");
    copy_file_atomically(workspace.preprocessed_directory / kPhantomDatasetName / "dataset.json",
                         directory_ / "dataset.json");
  }

  const fs::path& get_directory() const { return directory_; }
  fs::path get_checkpoint(int fold) const {
    return directory_ / fmt::format("fold_{}/checkpoint_final.pth", fold);
  }

  ModelDescription read_description() const {
    const Plans plans = Plans::read(directory_ / "plans.json");
    return {plans, DatasetDescription::read(directory_ / "dataset.json"),
            plans.get_configuration("3d_fullres")};
  }

  // Writes a checkpoint and returns its weights. Noise is added so that no parameter is exactly 0 or 1.
  Buffer<float> write_fold(int fold, std::uint64_t seed,
                           CheckpointMetadata metadata = {"nnUNetTrainer"}) const {
    const ModelDescription description = read_description();
    const TrainingConfig config{description.make_network(false), 1, {}, {1}};
    Buffer<float> weights = config.network.make_initial_weights(seed);
    Random random{seed};
    for (float& weight : weights) weight += static_cast<float>(random.uniform(-0.1, 0.1));
    metadata.init_args["configuration"] = "3d_fullres";
    write_checkpoint(get_checkpoint(fold), config, {weights, {.slots = {weights}}}, metadata, 0.01);
    return weights;
  }

 private:
  fs::path directory_;
};

}  // namespace nnunet
