// Estimates the duration of each phase of a training run on this machine, so that it can meet a time budget.
#pragma once

#include "training/fold_data.h"

namespace nnunet {

struct TimeEstimate {
  double step_seconds = 0, validation_step_seconds = 0;
  // The last checkpoints, the final validation, and the caller's extra passes over the validation masks.
  double finalization_seconds = 0;

  // Returns the shortest possible run time: one training step, one validation batch and the finalization.
  double get_minimum_seconds() const { return step_seconds + validation_step_seconds + finalization_seconds; }
};

struct ValidationWorkload {
  const FoldCases& cases;
  std::vector<int> mirror_axes;
  int extra_pass_count = 0;  // passes that the caller makes over the validation masks after training
};

// Times a few tiles with `window`, whose weights must be loaded, and extrapolates to the whole run.
TimeEstimate estimate_training_times(const Context& context, const SlidingWindow& window,
                                     const TrainingConfig& training_config,
                                     const ValidationWorkload& validation);

}  // namespace nnunet
