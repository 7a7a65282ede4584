// Samples voxel coordinates of each class, on which training centres its foreground patches.
#pragma once

#include "dataset/labels.h"

namespace nnunet {

struct ClassLocations {
  Target target;
  std::vector<std::array<std::int32_t, 3>> voxels;

  // True for the extra entry that exists with an ignore label, and samples all annotated voxels.
  bool is_annotated() const { return target.contains(0) && target.labels.size() > 1; }
};

inline std::array<std::int32_t, 3> to_voxel_coordinates(Index voxel_index, const Shape& shape) {
  const Index row = voxel_index / shape[2];
  return {static_cast<std::int32_t>(row / shape[1]), static_cast<std::int32_t>(row % shape[1]),
          static_cast<std::int32_t>(voxel_index % shape[2])};
}

// Samples each target uniformly: 10,000 voxels or 1% of its voxels, whichever is more, or all if it has
// fewer.
std::vector<ClassLocations> sample_class_locations(const Mask& mask, const LabelScheme& labels);

}  // namespace nnunet
