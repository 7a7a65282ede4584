// Data loaders, which prefetch batches of augmented patches for the training loop.
#pragma once

#include "augment/patch_params.h"
#include "tensor/tensor_view.h"

namespace nnunet {

struct BatchConfig {
  PatchConfig patch_config;
  Index global_batch_size = 2;  // summed over all ranks
  double foreground_fraction = 0.33;
  bool use_probabilistic_oversampling = false;
  std::uint64_t seed = 0;
  int rank = 0, rank_count = 1;
  // Prefix sums of the cases' sampling weights; empty for uniform sampling.
  std::vector<double> cumulative_case_weights{};

  // This rank's shard of the global batch.
  Index get_first_sample() const { return global_batch_size * rank / rank_count; }
  Index get_local_batch_size() const {
    return global_batch_size * (rank + 1) / rank_count - get_first_sample();
  }

  Index get_input_channel_count() const {
    return patch_config.channel_count + patch_config.previous_stage_label_count;
  }
  Index get_batch_bytes() const {
    return get_local_batch_size() * compute_voxel_count(patch_config.patch_size) *
           (4 * get_input_channel_count() + 2);
  }

  BatchView make_view(const float* images, const Label* labels, Device device = {},
                      const Stream* producer = nullptr) const {
    return {{images, get_local_batch_size(), get_input_channel_count(), patch_config.patch_size, device},
            {labels, get_local_batch_size(), 1, patch_config.patch_size, device},
            producer};
  }
};

// A patch depends only on the seed, `step` and `sample_index`, its index in the global batch.
PatchParams sample_patch_params(const TrainingSet& training_set, const BatchConfig& config, Index step,
                                Index sample_index);
void render_patch(const TrainingSet& training_set, const PatchConfig& config, const PatchParams& params,
                  float* image, Label* labels);

struct Batch {
  BatchView view;
  std::vector<std::string> case_names;  // one for each sample
};

struct HostBatch {
  Buffer<float> images;
  Buffer<Label> labels;

  explicit HostBatch(const BatchConfig& config)
      : images(config.get_local_batch_size() * config.get_input_channel_count() *
               compute_voxel_count(config.patch_config.patch_size)),
        labels(config.get_local_batch_size() * compute_voxel_count(config.patch_config.patch_size)) {}
};

HostBatch copy_batch_to_host(const BatchConfig& config, const BatchView& view);

class BatchLoader {
 public:
  BatchLoader() = default;
  BatchLoader(const BatchLoader&) = delete;
  BatchLoader& operator=(const BatchLoader&) = delete;
  virtual ~BatchLoader() = default;

  // The result is valid until the next call.
  virtual const Batch& get_next_batch() = 0;

  // Cumulative worker time: in total, and reading files.
  struct WorkerTimings {
    double busy_seconds = 0, reading_seconds = 0;
  };
  virtual WorkerTimings get_worker_timings() const { return {}; }
};

struct LoaderOptions {
  Index first_step = 0;
  int worker_count = 1;
  Device device;                  // where patches are augmented
  double gpu_cache_fraction = 0;  // of a GPU's free memory, for caching cases
};

// Uses the GPU only if its first batch matches the CPU's.
std::unique_ptr<BatchLoader> make_loader(const Context& context, const TrainingSet& training_set,
                                         const BatchConfig& config, const LoaderOptions& options);

Index estimate_loader_bytes(const BatchConfig& config, int worker_count);

// Returns the same batch of noise at every step, to benchmark a network without data loading.
std::unique_ptr<BatchLoader> make_dummy_loader(const BatchConfig& config, int label_count, Device device);

}  // namespace nnunet
