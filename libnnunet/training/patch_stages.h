// Progressive patch size: training starts with the smallest patch that the network accepts, and the patch
// grows in stages to the plans' size.
#pragma once

#include "planning/plans.h"

namespace nnunet {

// Each stage adds one unit (the product of an axis's strides) to the shortest axis that is below full size.
std::vector<Shape> list_stage_patch_sizes(const Configuration& configuration);

struct StageSchedule {
  int stage_count = 1, epoch_count = 1;

  // `budget_fraction` is the used fraction of a time budget. The further of the two measures applies.
  int get_stage(int epoch, double budget_fraction = 0) const;
  // With fewer epochs than stages, this is not the last stage.
  int get_final_stage() const { return get_stage(epoch_count - 1); }
  int get_first_epoch(int stage) const;
};

}  // namespace nnunet
