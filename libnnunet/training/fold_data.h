// The training and validation cases of one fold, and their batch loaders.
#pragma once

#include "preprocess/class_voxel_counts.h"
#include "training/experiment.h"
#include "training/loop.h"

namespace nnunet {

struct FoldCases {
  CaseStore store;
  ClassVoxelCounts class_voxel_counts;
  Split split;
  fs::path previous_stage_directory;     // masks from a cascade's previous stage, or empty
  std::vector<double> sampling_weights;  // one per training case; empty for uniform sampling

  // Selects the cases of `fold`, after checking that the cases in `preprocessed_directory` were preprocessed
  // with the settings of `model`.
  static FoldCases select_cases(const Context& context, const fs::path& preprocessed_directory,
                                const ModelDescription& model, const Recipe& recipe, const std::string& fold,
                                const fs::path& previous_stage_directory = {});

  // Returns the bytes needed for the cases' foreground locations, which training keeps in memory.
  Index estimate_sampling_bytes() const;
};

struct FoldLoaderOptions {
  Device device;
  int worker_count = 1;
  Index cache_bytes = 0;
  std::vector<int> mirror_axes;
};

// One rank's training and validation loaders, starting at `position`. If `cases` is null, they yield noise.
class DataLoaders {
 public:
  DataLoaders(const Context& context, const ModelDescription& model, const Recipe& recipe,
              const FoldCases* cases, const FoldLoaderOptions& options,
              const TrainingPosition& position = {});

  // Both keep the cached cases. After the first, which frees the loaders' GPU memory, only the second is
  // valid.
  void release_loaders();
  void set_patch_size(const Shape& patch_size, const TrainingPosition& position);

  TrainingData get_training_data() const { return {*training_loader_, *validation_loader_}; }
  const BatchConfig& get_batch_config() const { return batch_config_; }

 private:
  Context context_;
  Recipe recipe_;
  FoldLoaderOptions options_;
  int label_count_;
  BatchConfig batch_config_, validation_config_;
  std::unique_ptr<TrainingSet> training_set_, validation_set_;
  std::unique_ptr<BatchLoader> training_loader_, validation_loader_;
};

}  // namespace nnunet
