#include "training/time_budget.h"

#include "inference/tiling.h"

namespace nnunet {
namespace {

// The cost of one training step, including augmentation and the optimizer, in forward passes of its batch.
constexpr double kForwardPassesPerStep = 4;

// Conservative costs of the work outside the network, assuming a slow core and a slow disk.
constexpr double kSecondsPerCase = 0.005, kSecondsPerExportedVoxel = 40e-9, kSecondsPerScoredVoxel = 10e-9;
constexpr double kCheckpointBytesPerSecond = 150e6, kFixedSeconds = 0.1;

// Multiplies the extrapolated network time of the final validation, since a machine's speed varies over time.
constexpr double kSafetyFactor = 1.15;

constexpr double kMinTimingSeconds = 0.25;

double measure_seconds_per_tile(const Context& context, const SlidingWindow& window, const Shape& patch_size,
                                Index channel_count, Index tile_count) {
  const Image image(channel_count, {patch_size[0] * tile_count, patch_size[1], patch_size[2]}, 0.0F);
  Session session;
  const auto time_tiles = [&] {
    const Stopwatch stopwatch;
    window.predict_masks(context.copy_without_progress(), session, image, {.step_size = 1}, {});
    return stopwatch.get_elapsed_seconds();
  };
  // Warm-up run: it allocates the buffers and fills the caches.
  time_tiles();
  double seconds = 0, run_count = 0;
  for (; seconds < kMinTimingSeconds; ++run_count) seconds += time_tiles();
  return seconds / run_count / static_cast<double>(tile_count);
}

}  // namespace

TimeEstimate estimate_training_times(const Context& context, const SlidingWindow& window,
                                     const TrainingConfig& training_config,
                                     const ValidationWorkload& validation) {
  const std::vector<std::string>& case_names = validation.cases.split.validation;
  double tile_count = 0, total_voxel_count = 0;
  for (const std::string& name : case_names) {
    const Shape shape = validation.cases.store.read_shape(name);
    double case_tile_count = std::ldexp(1, static_cast<int>(validation.mirror_axes.size()));
    for (int axis = 0; axis < 3; ++axis)
      case_tile_count *= static_cast<double>(
          compute_tile_starts(shape[axis], training_config.get_patch_size()[axis], 0.5).size());
    tile_count += case_tile_count;
    total_voxel_count += static_cast<double>(compute_voxel_count(shape));
  }
  const auto case_count = static_cast<double>(case_names.size());
  const Index timed_tile_count =
      std::min<Index>(window.get_max_batch_size(), std::lround(tile_count / case_count));
  const double tile_seconds =
      measure_seconds_per_tile(context, window, training_config.get_patch_size(),
                               training_config.network.get_input_channel_count(), timed_tile_count);

  // Cases are distributed over the ranks for prediction. The root rank alone computes the metrics.
  const double rank_fraction = std::ceil(case_count / context.communicator->rank_count) / case_count;
  const double prediction_seconds = kSafetyFactor * tile_count * tile_seconds + case_count * kSecondsPerCase +
                                    total_voxel_count * kSecondsPerExportedVoxel;
  const double evaluation_seconds =
      (1 + validation.extra_pass_count) * total_voxel_count * kSecondsPerScoredVoxel;
  const auto checkpoint_bytes = static_cast<double>(sizeof(float) * training_config.network.weight_count *
                                                    (1 + get_slot_names(training_config.optimizer).size()));
  const double batch_seconds = tile_seconds * static_cast<double>(training_config.batch_size);
  return {.step_seconds = kForwardPassesPerStep * batch_seconds,
          .validation_step_seconds = 1.5 * batch_seconds,
          // Two checkpoints are written: the best and the final one.
          .finalization_seconds = rank_fraction * prediction_seconds + evaluation_seconds +
                                  2 * checkpoint_bytes / kCheckpointBytesPerSecond + kFixedSeconds};
}

}  // namespace nnunet
