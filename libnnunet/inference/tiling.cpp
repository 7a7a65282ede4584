#include "inference/tiling.h"

#include <hwy/base.h>

#include "base/statistics.h"

namespace nnunet {

std::vector<Index> compute_tile_starts(Index length, Index patch_length, double step_size) {
  if (length <= patch_length) return {-((patch_length - length) / 2)};
  const auto max_start = static_cast<double>(length - patch_length);
  const double interval_count =
      std::min(max_start, std::ceil(max_start / (static_cast<double>(patch_length) * step_size)));
  std::vector<Index> starts(static_cast<std::size_t>(interval_count) + 1);
  for (std::size_t i = 0; i < starts.size(); ++i)
    starts[i] = round_to_even(max_start / interval_count * static_cast<double>(i));
  return starts;
}

Image compute_tile_weights(const Shape& patch_shape) {
  std::array<std::vector<double>, 3> profiles;
  for (int axis = 0; axis < 3; ++axis) {
    for (Index offset = -(patch_shape[axis] / 2); std::ssize(profiles[axis]) < patch_shape[axis]; ++offset) {
      const double z_score = 8 * static_cast<double>(offset) / static_cast<double>(patch_shape[axis]);
      profiles[axis].push_back(std::exp(-z_score * z_score / 2));
    }
  }
  Image weights(1, patch_shape);
  float* output = weights.values.data();
  float min_positive_weight = INFINITY;
  for (const double z : profiles[0]) {
    for (const double y : profiles[1]) {
      for (const double x : profiles[2]) {
        const float weight = *output++ = hwy::F32FromF16(hwy::F16FromF32(static_cast<float>(10 * z * y * x)));
        min_positive_weight = weight > 0 ? std::min(min_positive_weight, weight) : min_positive_weight;
      }
    }
  }
  std::ranges::replace(weights.values, 0.0F, min_positive_weight);
  return weights;
}

}  // namespace nnunet
