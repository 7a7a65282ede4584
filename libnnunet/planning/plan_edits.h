// Merges a user's edits of a plans file into newly generated plans.
#pragma once

#include "formats/json.h"

namespace nnunet {

struct MergedPlans {
  Json plans;
  std::vector<std::string> kept_edits;  // JSON pointers
  // JSON pointers of the values that both the user and the planner changed. `plans` has the planner's value.
  std::vector<std::string> conflicts;
};

// A three-way merge of `existing`, the current file, and `generated`. `base` is the planner's previous
// output. If `base` is null, a user's edit is indistinguishable from a change of the dataset, so every
// planned value that differs is a conflict.
MergedPlans merge_plan_edits(const Json& base_plans, const Json& existing_plans, const Json& generated_plans);

}  // namespace nnunet
