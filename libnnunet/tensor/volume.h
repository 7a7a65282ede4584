// Voxel arrays. Axes are always (channel, z, y, x), x fastest; a 2D image has depth 1.
#pragma once

#include <array>
#include <span>

#include "platform/buffer.h"
#include "tensor/shape.h"

namespace nnunet {

using Spacing = std::array<double, 3>;  // z, y, x, normally in mm
using Label = std::int16_t;

// The label of background outside the nonzero region of a scan, and of padding.
inline constexpr Label kOutsideLabel = -1;

struct Box {
  Shape begin{};
  Shape end{};  // exclusive

  Shape get_shape() const { return {end[0] - begin[0], end[1] - begin[1], end[2] - begin[2]}; }
  bool operator==(const Box&) const = default;
};

template <class T>
struct Volume {
  Index channel_count = 0;
  Shape shape{};
  Buffer<T> values;

  Volume() = default;
  Volume(Index channel_count, const Shape& shape)
      : channel_count(channel_count), shape(shape), values(channel_count * get_voxel_count()) {}
  Volume(Index channel_count, const Shape& shape, T fill_value)
      : channel_count(channel_count), shape(shape), values(channel_count * get_voxel_count(), fill_value) {}
  Volume(Index channel_count, const Shape& shape, Buffer<T> values)
      : channel_count(channel_count), shape(shape), values(std::move(values)) {}

  bool empty() const { return channel_count == 0; }
  Index get_voxel_count() const { return compute_voxel_count(shape); }
  std::span<T> get_channel(Index c) {
    return std::span(values).subspan(c * get_voxel_count(), get_voxel_count());
  }
  std::span<const T> get_channel(Index c) const {
    return std::span(values).subspan(c * get_voxel_count(), get_voxel_count());
  }
  T* get_row(Index c, Index z, Index y) {
    return values.data() + ((c * shape[0] + z) * shape[1] + y) * shape[2];
  }
  const T* get_row(Index c, Index z, Index y) const {
    return values.data() + ((c * shape[0] + z) * shape[1] + y) * shape[2];
  }
  bool operator==(const Volume&) const = default;
};

using Image = Volume<float>;
using Mask = Volume<Label>;

// Calls visit(label, begin, end) on each run of equal labels.
template <class Visit>
void for_each_run(std::span<const Label> labels, Visit visit) {
  constexpr Index kBlockSize = 32;
  const Index label_count = std::ssize(labels);
  for (Index begin = 0, end = 0; begin < label_count; begin = end) {
    const Label label = labels[begin];
    for (; end + kBlockSize <= label_count; end += kBlockSize) {
      Label difference_bits = 0;
      for (Index i = 0; i < kBlockSize; ++i)
        difference_bits = static_cast<Label>(difference_bits | (labels[end + i] ^ label));
      if (difference_bits != 0) break;
    }
    while (end < label_count && labels[end] == label) ++end;
    visit(label, begin, end);
  }
}

}  // namespace nnunet
