// Locates a trained model's checkpoints, plans.json and dataset.json, and checks that they are consistent.
#pragma once

#include "dataset/description.h"
#include "models/checkpoint.h"
#include "planning/plans.h"

namespace nnunet {

// A model's metadata: everything except its weights.
struct ModelDescription {
  Plans plans;
  DatasetDescription dataset;
  Configuration configuration;

  int get_previous_stage_channel_count() const {
    return configuration.previous_stage.empty() ? 0 : dataset.labels.label_count - 1;
  }
  Graph make_network(bool use_batch_norm) const;
};

// Returns a checkpoint's "init_args", without the paths and case names in dataset.json.
Json make_init_arguments(const ModelDescription& model, const std::string& fold);

struct ModelSelection {
  fs::path path;                   // a model directory, a fold directory, or an exported zip
  std::vector<std::string> folds;  // empty: all folds that have `checkpoint`
  std::string checkpoint = "checkpoint_final.pth";
  bool trust_trainer = false;  // the user confirms that an unknown trainer uses the plans' network
};

struct TrainedModel {
  std::shared_ptr<const ScratchDirectory>
      unpacked_directory;  // holds the extracted files if the model is a zip
  fs::path directory;
  std::vector<fs::path> checkpoints;
  CheckpointFile first_checkpoint;  // loaded without its training history and optimizer state
  ModelDescription description;
  bool trust_trainer = false;

  static TrainedModel open(const ModelSelection& selection);

  Graph make_network() const { return description.make_network(first_checkpoint.has_batch_norm()); }
  std::vector<int> get_mirror_axes() const {
    return first_checkpoint.get_mirror_axes(description.configuration.get_dimension_count());
  }
  Buffer<float> load_weights(std::size_t checkpoint_index, Buffer<float> storage = {}) const;
};

}  // namespace nnunet
