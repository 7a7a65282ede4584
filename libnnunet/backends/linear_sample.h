// One entry of a linear interpolation table.
#pragma once

namespace nnunet {

// Input index `low` has weight 1 - `fraction`, and `high` has weight `fraction`.
struct LinearSample {
  int low, high;
  float fraction;
};

}  // namespace nnunet
