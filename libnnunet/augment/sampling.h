// Nearest-neighbor and trilinear interpolation of images and labels. Compiled for both the CPU and the GPU.
#pragma once

#include <cmath>

#include "base/host_device.h"
#include "image/label_vote.h"

namespace nnunet {

constexpr Index to_linear_index(const Shape& voxel, const Shape& shape) {
  return (voxel[0] * shape[1] + voxel[1]) * shape[2] + voxel[2];
}

// A box of voxels within a larger array. The data pointers that are used with it point to its first voxel.
struct SourceBox {
  std::array<std::int32_t, 3> size;
  Index row_stride, slice_stride;  // in elements of the enclosing array
};

// A position in or near `box`: the voxel `corner` (the floor of the position) and the `fraction` beyond it.
// Neighbor `i`, from 0 to 7, is `corner` plus 1 along z, y and x where bits 2, 1 and 0 of `i` are set.
struct SamplePoint {
  const SourceBox& box;
  std::array<std::int32_t, 3> corner;
  std::array<float, 3> fraction;

  NNUNET_HOST_DEVICE int get_nearest_index() const {
    return (fraction[0] >= 0.5F ? 4 : 0) + (fraction[1] >= 0.5F ? 2 : 0) + (fraction[2] >= 0.5F ? 1 : 0);
  }

  NNUNET_HOST_DEVICE float get_weight(int i) const {
    float product = 1;
    for (int axis = 0; axis < 3; ++axis)
      product *= (i & (4 >> axis)) != 0 ? fraction[axis] : 1 - fraction[axis];
    return product;
  }

  template <class T>
  NNUNET_HOST_DEVICE T get_neighbor(const T* values, int i, T padding) const {
    const std::int32_t z = corner[0] + (i >> 2), y = corner[1] + ((i >> 1) & 1), x = corner[2] + (i & 1);
    const bool is_inside =
        z >= 0 && z < box.size[0] && y >= 0 && y < box.size[1] && x >= 0 && x < box.size[2];
    return is_inside ? values[z * box.slice_stride + y * box.row_stride + x] : padding;
  }

  template <class T>
  NNUNET_HOST_DEVICE T sample_nearest(const T* values, T padding) const {
    return get_neighbor(values, get_nearest_index(), padding);
  }

  NNUNET_HOST_DEVICE float sample_linear(const float* values) const {
    float sum = 0;
    for (int i = 0; i < 8; ++i) sum += get_weight(i) * get_neighbor(values, i, 0.0F);
    return sum;
  }

  NNUNET_HOST_DEVICE Label sample_linear(const Label* labels) const {
    LabelVote<float> vote{};
    for (int i = 0; i < 8; ++i) {
      vote.weights[i] = get_weight(i);
      vote.labels[i] =
          i >= 4 && fraction[0] == 0 ? vote.labels[0] : get_neighbor(labels, i, Label{kOutsideLabel});
    }
    return vote.get_argmax_label(LabelTiebreak::nearest, get_nearest_index());
  }
};

// An affine map from patch voxels to positions in `box`: position = matrix * (z, y, x) + origin.
struct PatchMap {
  SourceBox box;
  std::array<std::array<double, 3>, 3> matrix;
  std::array<double, 3> origin;
  bool use_nearest_images, use_nearest_labels;

  NNUNET_HOST_DEVICE float compute_row_start(int axis, int z, int y) const {
    return static_cast<float>(origin[axis] + matrix[axis][0] * z + matrix[axis][1] * y);
  }

  NNUNET_HOST_DEVICE SamplePoint compute_sample_point(int z, int y, int x) const {
    SamplePoint result{box, {}, {}};
    for (int axis = 0; axis < 3; ++axis) {
      const float position =
          compute_row_start(axis, z, y) + static_cast<float>(matrix[axis][2]) * static_cast<float>(x);
      result.corner[axis] = static_cast<std::int32_t>(floorf(position));
      result.fraction[axis] = position - floorf(position);
    }
    return result;
  }

  NNUNET_HOST_DEVICE float sample_image(const float* values, int z, int y, int x) const {
    return use_nearest_images ? compute_sample_point(z, y, x).sample_nearest(values, 0.0F)
                              : compute_sample_point(z, y, x).sample_linear(values);
  }

  NNUNET_HOST_DEVICE Label sample_label(const Label* labels, int z, int y, int x) const {
    return use_nearest_labels ? compute_sample_point(z, y, x).sample_nearest(labels, Label{kOutsideLabel})
                              : compute_sample_point(z, y, x).sample_linear(labels);
  }
};

}  // namespace nnunet
