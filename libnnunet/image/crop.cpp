#include "image/crop.h"

#include <algorithm>
#include <string>

#include "base/vectorize.h"
#include "image/components.h"

namespace nnunet {
namespace {

NNUNET_VECTORIZED void select_zero_voxels(const Image& image, Index row,
                                          std::uint8_t* __restrict is_selected) {
  const Index width = image.shape[2];
  std::fill_n(is_selected, width, 1);
  for (Index c = 0; c < image.channel_count; ++c) {
    const float* values = image.get_row(c, 0, row);
    for (Index x = 0; x < width; ++x) is_selected[x] &= values[x] == 0 ? 1 : 0;
  }
}

}  // namespace

Box compute_nonzero_box(const Image& image) {
  Box box{image.shape, {}};
  std::string is_zero(image.shape[2], '\0');
  for (Index row = 0; row < image.shape[0] * image.shape[1]; ++row) {
    // Once the box spans all columns, a row inside it cannot enlarge it. Most rows of a CT are such rows.
    const Index z = row / image.shape[1], y = row % image.shape[1];
    if (box.get_shape()[2] == image.shape[2] && z < box.end[0] && y >= box.begin[1] && y < box.end[1])
      continue;
    select_zero_voxels(image, row, reinterpret_cast<std::uint8_t*>(is_zero.data()));
    const auto first_nonzero = is_zero.find('\0');
    if (first_nonzero == std::string::npos) continue;
    const Shape min_corner{z, y, static_cast<Index>(first_nonzero)};
    const Shape max_corner{min_corner[0], min_corner[1], static_cast<Index>(is_zero.rfind('\0'))};
    for (int axis = 0; axis < 3; ++axis) {
      box.begin[axis] = std::min(box.begin[axis], min_corner[axis]);
      box.end[axis] = std::max(box.end[axis], max_corner[axis] + 1);
    }
  }
  return box.end[0] == 0 ? Box{{}, image.shape} : box;
}

void mark_outside_voxels(const Image& image, Mask& mask) {
  const auto [depth, height, width] = image.shape;
  const ConnectedComponents zero_components = find_connected_components(
      image.shape, Connectivity::faces,
      [&](Index row, std::uint8_t* is_selected) { select_zero_voxels(image, row, is_selected); });
  std::vector<bool> touches_border(zero_components.voxel_counts.size());
  for (const auto& run : zero_components.runs) {
    const Index z = run.row_index / height, y = run.row_index % height;
    if (z == 0 || z == depth - 1 || y == 0 || y == height - 1 || run.begin == 0 || run.end == width) {
      touches_border[run.component_index] = true;
    }
  }
  for (const auto& run : zero_components.runs) {
    if (!touches_border[run.component_index]) continue;
    for (Label& label : ConnectedComponents::get_run_voxels(run, mask))
      label = label == 0 ? kOutsideLabel : label;
  }
}

template <class T>
void copy_box(const Volume<T>& volume, const Box& box, T padding, T* output) {
  const Index width = box.get_shape()[2];
  const Index left_padding = std::clamp<Index>(-box.begin[2], 0, width);
  const Index copy_width =
      std::max<Index>(0, std::min(box.end[2], volume.shape[2]) - std::max<Index>(box.begin[2], 0));
  for (Index c = 0; c < volume.channel_count; ++c) {
    for (Index z = box.begin[0]; z < box.end[0]; ++z) {
      for (Index y = box.begin[1]; y < box.end[1]; ++y, output += width) {
        if (z < 0 || z >= volume.shape[0] || y < 0 || y >= volume.shape[1] || copy_width == 0) {
          std::fill_n(output, width, padding);
          continue;
        }
        T* right_padding_begin = std::copy_n(volume.get_row(c, z, y) + box.begin[2] + left_padding,
                                             copy_width, std::fill_n(output, left_padding, padding));
        std::fill(right_padding_begin, output + width, padding);
      }
    }
  }
}

template void copy_box(const Image&, const Box&, float, float*);
template void copy_box(const Mask&, const Box&, Label, Label*);

}  // namespace nnunet
