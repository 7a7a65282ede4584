#include "image/axes.h"

#include <algorithm>

#include "base/vectorize.h"
#include "runtime/parallel.h"

namespace nnunet {

AxisOrder AxisOrder::get_inverse() const {
  AxisOrder result;
  for (int axis = 0; axis < 3; ++axis) {
    result.source_axes[source_axes[axis]] = axis;
    result.is_flipped[source_axes[axis]] = is_flipped[axis];
  }
  return result;
}

AxisOrder AxisOrder::compose_with(const AxisOrder& next_order) const {
  AxisOrder result{next_order.permute_values(source_axes), next_order.permute_values(is_flipped)};
  for (int axis = 0; axis < 3; ++axis)
    result.is_flipped[axis] = result.is_flipped[axis] != next_order.is_flipped[axis];
  return result;
}

// Swaps each row in [begin, end) with its mirrored row, unless that row has a lower index.
template <class T>
NNUNET_VECTORIZED static void flip_rows(T* values, Index begin, Index end, const Shape& shape,
                                        const std::array<bool, 3>& is_flipped) {
  const Index depth = shape[0], height = shape[1], width = shape[2];
  for (Index row = begin; row < end; ++row) {
    const Index z = row / height % depth, y = row % height;
    const Index mirrored_row =
        row + (is_flipped[0] ? (depth - 1 - 2 * z) * height : 0) + (is_flipped[1] ? height - 1 - 2 * y : 0);
    if (mirrored_row < row || (mirrored_row == row && !is_flipped[2])) continue;
    T *row_values = values + row * width, *mirrored_values = values + mirrored_row * width;
    const Index swap_count = mirrored_row == row ? width / 2 : width;
    if (is_flipped[2]) {
#pragma omp simd
      for (Index x = 0; x < swap_count; ++x) std::swap(row_values[x], mirrored_values[width - 1 - x]);
    } else {
      std::swap_ranges(row_values, row_values + width, mirrored_values);
    }
  }
}

template <class T>
Volume<T> reorder_axes(Volume<T> volume, const AxisOrder& order) {
  if (order == AxisOrder{}) return volume;
  // Flips alone, such as from LPS to RAS, need no copy.
  if (order.source_axes == AxisOrder().source_axes && !volume.values.empty()) {
    parallel_for_chunks(std::ssize(volume.values) / volume.shape[2], ceil_div(1 << 17, volume.shape[2]),
                        [&](Index begin, Index end) {
                          flip_rows(volume.values.data(), begin, end, volume.shape, order.is_flipped);
                        });
    return volume;
  }
  Volume<T> result(volume.channel_count, order.permute_values(volume.shape));
  const Shape& shape = result.shape;
  Shape input_strides = order.permute_values(Shape{volume.shape[1] * volume.shape[2], volume.shape[2], 1});
  Index start_offset = 0;
  for (int axis = 0; axis < 3; ++axis) {
    if (!order.is_flipped[axis]) continue;
    start_offset += (shape[axis] - 1) * input_strides[axis];
    input_strides[axis] = -input_strides[axis];
  }
  // Copies in cubic blocks, so that the input's cache lines are reused whichever axis is contiguous.
  constexpr Index kBlockSize = 32;
  const Index z_block_count = ceil_div(shape[0], kBlockSize), y_block_count = ceil_div(shape[1], kBlockSize);
  parallel_for(volume.channel_count * z_block_count * y_block_count, [&](Index task_index) {
    const Index c = task_index / (z_block_count * y_block_count),
                z0 = task_index / y_block_count % z_block_count * kBlockSize,
                y0 = task_index % y_block_count * kBlockSize;
    const T* input = volume.get_channel(c).data() + start_offset;
    for (Index x0 = 0; x0 < shape[2]; x0 += kBlockSize) {
      for (Index z = z0; z < std::min(shape[0], z0 + kBlockSize); ++z) {
        for (Index y = y0; y < std::min(shape[1], y0 + kBlockSize); ++y) {
          T* output_row = result.get_row(c, z, y);
          const T* input_row = input + z * input_strides[0] + y * input_strides[1];
          for (Index x = x0; x < std::min(shape[2], x0 + kBlockSize); ++x)
            output_row[x] = input_row[x * input_strides[2]];
        }
      }
    }
  });
  return result;
}

template <class T>
void flip_axes_in_place(std::span<T> values, const Shape& shape, const std::array<bool, 3>& is_flipped) {
  if (is_flipped[0] || is_flipped[1] || is_flipped[2])
    flip_rows(values.data(), 0, std::ssize(values) / shape[2], shape, is_flipped);
}

template void flip_axes_in_place(std::span<float>, const Shape&, const std::array<bool, 3>&);
template void flip_axes_in_place(std::span<Label>, const Shape&, const std::array<bool, 3>&);
template Image reorder_axes(Image, const AxisOrder&);
template Mask reorder_axes(Mask, const AxisOrder&);

}  // namespace nnunet
