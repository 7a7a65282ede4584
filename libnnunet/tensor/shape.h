// Spatial shapes. Axes are always z, y, x, with x fastest; a 2D image has depth 1.
#pragma once

#include <array>
#include <span>

#include "base/index.h"

namespace nnunet {

using Shape = std::array<Index, 3>;

constexpr Index compute_voxel_count(const Shape& shape) { return shape[0] * shape[1] * shape[2]; }

// The limit on the elements of one array: 2048^3. A header that declares more is rejected before allocation.
inline constexpr Index kMaxElementCount = Index{1} << 33;

// The product of `shape`, checked against kMaxElementCount.
Index compute_element_count(std::span<const Index> shape);

}  // namespace nnunet
