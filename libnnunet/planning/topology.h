// Derives a U-Net's stages, kernel sizes and strides from a patch size, and estimates its memory use.
#pragma once

#include "planning/architecture.h"

namespace nnunet {

struct Topology {
  Architecture architecture;  // has kernel sizes and strides, but no feature counts
  Shape patch;                // rounded up to a multiple of the strides' product
};

// Adds stages that halve the axes with the finest spacing, until no feature map edge can be halved without
// falling below `min_edge`.
Topology compute_topology(int dimension_count, Spacing spacing, const std::array<double, 3>& patch,
                          int min_edge);

// The planners' memory estimate: the number of values that all convolutions output for one patch.
double compute_feature_map_size(const Architecture& architecture, const Shape& patch, Index class_count);

}  // namespace nnunet
