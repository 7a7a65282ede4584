// Lossless permutation and flipping of a volume's axes.
#pragma once

#include "tensor/volume.h"

namespace nnunet {

struct AxisOrder {
  std::array<int, 3> source_axes{0, 1, 2};  // output axis i is input axis source_axes[i]
  std::array<bool, 3> is_flipped{};         // output axis i is reversed if is_flipped[i]

  AxisOrder get_inverse() const;
  AxisOrder compose_with(const AxisOrder& next_order) const;
  bool operator==(const AxisOrder&) const = default;

  template <class T>
  std::array<T, 3> permute_values(const std::array<T, 3>& axis_values) const {
    return {axis_values[source_axes[0]], axis_values[source_axes[1]], axis_values[source_axes[2]]};
  }
};

// T is float or Label.
template <class T>
Volume<T> reorder_axes(Volume<T> volume, const AxisOrder& order);

// Reverses the axes selected by `is_flipped`. `values` holds one or more channels of `shape`.
template <class T>
void flip_axes_in_place(std::span<T> values, const Shape& shape, const std::array<bool, 3>& is_flipped);

}  // namespace nnunet
