#include "augment/spatial.h"

#include <cstring>

#include "base/vectorize.h"
#include "image/crop.h"
#include "image/label_vote.h"

namespace nnunet {
namespace {

Box compute_central_box(const PatchConfig& config, const Box& crop) {
  Box box;
  for (int axis = 0; axis < 3; ++axis) {
    box.begin[axis] = crop.begin[axis] + crop.get_shape()[axis] / 2 - config.patch_size[axis] / 2;
    box.end[axis] = box.begin[axis] + config.patch_size[axis];
  }
  return box;
}

double compute_center(const Box& box, int axis) {
  return static_cast<double>(box.begin[axis] + box.end[axis] - 1) / 2;
}

// The source position of each voxel of one patch row, as a corner voxel and the fractions beyond it.
struct RowPositions {
  enum Coverage : std::uint8_t { outside, partial, inside };
  std::array<std::vector<std::int32_t>, 3> corner;  // relative to the box
  std::array<std::vector<float>, 3> fraction;
  std::vector<std::int32_t> coverage;
  std::vector<Index> offset;  // the corner's offset in the source array

  explicit RowPositions(Index width) : coverage(width), offset(width) {
    corner.fill(coverage);
    fraction.fill(std::vector<float>(width));
  }
};

// If `is_in_plane`, z positions are integers, so a voxel is inside without a second slice to interpolate
// with.
NNUNET_VECTORIZED void locate_row(const PatchMap& map, int z, int y, bool is_in_plane, RowPositions& row) {
  const auto width = static_cast<std::int32_t>(row.coverage.size());
  std::int32_t* __restrict coverage = row.coverage.data();
  std::fill_n(coverage, width, RowPositions::inside);
  for (int axis = 0; axis < 3; ++axis) {
    const auto row_start = map.compute_row_start(axis, z, y), step = static_cast<float>(map.matrix[axis][2]);
    const auto length = map.box.size[axis], last_inner_corner = length - (is_in_plane && axis == 0 ? 1 : 2);
    std::int32_t* __restrict corner = row.corner[axis].data();
    float* __restrict fraction = row.fraction[axis].data();
    for (std::int32_t x = 0; x < width; ++x) {
      const float position = row_start + step * static_cast<float>(x), floor_position = std::floor(position);
      corner[x] = static_cast<std::int32_t>(floor_position);
      fraction[x] = position - floor_position;
      const std::int32_t overlaps_box =
          static_cast<std::int32_t>(corner[x] >= -1) & static_cast<std::int32_t>(corner[x] < length);
      coverage[x] =
          std::min(coverage[x], overlaps_box + (static_cast<std::int32_t>(corner[x] >= 0) &
                                                static_cast<std::int32_t>(corner[x] <= last_inner_corner)));
    }
  }
  Index* __restrict offset = row.offset.data();
  for (std::int32_t x = 0; x < width; ++x)
    offset[x] =
        row.corner[0][x] * map.box.slice_stride + row.corner[1][x] * map.box.row_stride + row.corner[2][x];
}

// Interpolates one row. Voxels whose neighbors are all inside the box take a fast path; the others use
// SamplePoint.
template <bool kIsInPlane>
class RowSampler {
 public:
  RowSampler(const SourceBox& box, const RowPositions& row)
      : box_(box), row_stride_(box.row_stride), row_(row) {}

  NNUNET_VECTORIZED void sample_linear(const float* values, float* __restrict output) const {
    using FloatPair = float __attribute__((vector_size(8)));
    const auto load_pair = [](const float* source) {
      FloatPair pair;
      std::memcpy(&pair, source, sizeof pair);
      return pair;
    };
    for (Index x = 0; x < std::ssize(row_.coverage); ++x) {
      if (row_.coverage[x] != RowPositions::inside) {
        output[x] = row_.coverage[x] == RowPositions::outside ? 0 : get_sample_point(x).sample_linear(values);
        continue;
      }
      const float* source = values + get_offset(x);
      FloatPair first_row = load_pair(source), second_row = load_pair(source + row_stride_);
      if constexpr (!kIsInPlane) {
        first_row += row_.fraction[0][x] * (load_pair(source + box_.slice_stride) - first_row);
        second_row +=
            row_.fraction[0][x] * (load_pair(source + row_stride_ + box_.slice_stride) - second_row);
      }
      const FloatPair x_neighbors = first_row + row_.fraction[1][x] * (second_row - first_row);
      output[x] = x_neighbors[0] + row_.fraction[2][x] * (x_neighbors[1] - x_neighbors[0]);
    }
  }

  NNUNET_VECTORIZED void sample_linear(const Label* labels, Label* __restrict output) const {
    const auto load_pair = [](const Label* source) {
      std::uint32_t pair = 0;
      std::memcpy(&pair, source, sizeof pair);
      return pair;
    };
    for (Index x = 0; x < std::ssize(row_.coverage); ++x) {
      output[x] = kOutsideLabel;
      if (row_.coverage[x] == RowPositions::outside) continue;
      if (row_.coverage[x] == RowPositions::inside) {
        const Label* source = labels + get_offset(x);
        const std::uint32_t repeated_label = static_cast<std::uint16_t>(*source) * 0x10001U;
        output[x] = *source;
        const auto compute_mismatch_bits = [&](const Label* corner) {
          return (load_pair(corner) ^ repeated_label) | (load_pair(corner + row_stride_) ^ repeated_label);
        };
        if ((compute_mismatch_bits(source) |
             (kIsInPlane ? 0 : compute_mismatch_bits(source + box_.slice_stride))) == 0)
          continue;
      }
      output[x] = get_sample_point(x).sample_linear(labels);
    }
  }

  template <class T>
  void sample_nearest(const T* values, T padding, T* output) const {
    for (Index x = 0; x < std::ssize(row_.coverage); ++x)
      output[x] = get_sample_point(x).sample_nearest(values, padding);
  }

 private:
  Index get_offset(Index x) const { return row_.offset[x]; }

  SamplePoint get_sample_point(Index x) const {
    return {box_,
            {row_.corner[0][x], row_.corner[1][x], row_.corner[2][x]},
            {row_.fraction[0][x], row_.fraction[1][x], row_.fraction[2][x]}};
  }

  SourceBox box_;
  Index row_stride_;
  const RowPositions& row_;
};

template <bool kIsInPlane>
void warp_patch(const PatchConfig& config, const PatchMap& map, const CaseData& data, Index box_offset,
                const PatchView& output) {
  const auto [depth, height, width] = config.patch_size;
  RowPositions positions(width);
  const RowSampler<kIsInPlane> sampler(map.box, positions);
  for (Index row = 0; row < depth * height; ++row) {
    locate_row(map, static_cast<int>(row / height), static_cast<int>(row % height), kIsInPlane, positions);
    for (Index c = 0; c < config.channel_count; ++c) {
      const float* values = data.image.get_channel(c).data() + box_offset;
      float* destination = output.image.data() + (c * depth * height + row) * width;
      if (map.use_nearest_images) {
        sampler.sample_nearest(values, 0.0F, destination);
      } else {
        sampler.sample_linear(values, destination);
      }
    }
    for (const auto& [mask, destination] :
         {std::pair{&data.mask, output.mask}, {&data.previous_stage_mask, output.previous_stage_mask}}) {
      if (destination.empty()) continue;
      const Label* labels = mask->values.data() + box_offset;
      if (map.use_nearest_labels) {
        sampler.sample_nearest(labels, kOutsideLabel, destination.data() + row * width);
      } else {
        sampler.sample_linear(labels, destination.data() + row * width);
      }
    }
  }
}

template <class T>
void reorder_patch(std::span<T> values, const Shape& shape, const AxisOrder& order) {
  if (order.source_axes == AxisOrder().source_axes || values.empty())
    return flip_axes_in_place(values, shape, order.is_flipped);
  Volume<T> volume(std::ssize(values) / compute_voxel_count(shape), shape,
                   Buffer<T>(values.begin(), values.end()));
  std::ranges::copy(reorder_axes(std::move(volume), order).values, values.begin());
}

}  // namespace

Box compute_source_box(const PatchConfig& config, const PatchParams& params, const Shape& shape) {
  Box box = compute_central_box(config, params.crop);
  for (int axis = 0; axis < 3; ++axis) {
    if (params.affine_matrix) {
      double half_extent = 0;
      for (int i = 0; i < 3; ++i)
        half_extent +=
            std::abs((*params.affine_matrix)[axis][i]) * static_cast<double>(config.patch_size[i] - 1) / 2;
      box.begin[axis] =
          std::max(params.crop.begin[axis],
                   static_cast<Index>(std::floor(compute_center(params.crop, axis) - half_extent)) - 1);
      box.end[axis] =
          std::min(params.crop.end[axis],
                   static_cast<Index>(std::ceil(compute_center(params.crop, axis) + half_extent)) + 2);
    }
    box.begin[axis] = std::clamp<Index>(box.begin[axis], 0, shape[axis]);
    box.end[axis] = std::clamp(box.end[axis], box.begin[axis], shape[axis]);
  }
  return box;
}

PatchMap make_patch_map(const PatchConfig& config, const PatchParams& params, const Box& box,
                        const Shape& array_shape) {
  const bool is_warped = params.affine_matrix.has_value();
  const Matrix matrix = params.affine_matrix.value_or(kIdentity);
  const Box centered_box = is_warped ? params.crop : compute_central_box(config, params.crop);
  PatchMap map{.box = {{}, array_shape[2], array_shape[1] * array_shape[2]},
               .use_nearest_images = !is_warped || config.augmentation.nearest_images,
               .use_nearest_labels = !is_warped || config.augmentation.nearest_labels};
  for (int axis = 0; axis < 3; ++axis) {
    map.box.size[axis] = static_cast<std::int32_t>(box.get_shape()[axis]);
    map.origin[axis] = compute_center(centered_box, axis) - static_cast<double>(box.begin[axis]);
    for (int i = 0; i < 3; ++i) {
      map.matrix[axis][i] =
          (params.axis_order.is_flipped[i] ? -1 : 1) * matrix[axis][params.axis_order.source_axes[i]];
      map.origin[axis] -= map.matrix[axis][i] * compute_center({{}, config.patch_size}, i);
    }
  }
  return map;
}

void extract_patch(const PatchConfig& config, const PatchParams& params, const CaseData& data, const Box& box,
                   const PatchView& output) {
  if (compute_voxel_count(box.get_shape()) == 0) {
    std::ranges::fill(output.image, 0);
    std::ranges::fill(output.mask, kOutsideLabel);
    std::ranges::fill(output.previous_stage_mask, kOutsideLabel);
    return;
  }
  if (params.affine_matrix) {
    const PatchMap map = make_patch_map(config, params, box, data.image.shape);
    // An in-plane transform may also swap axes, but every source z position is still an integer.
    return (config.is_in_plane()
                ? warp_patch<true>
                : warp_patch<false>)(config, map, data,
                                     to_linear_index(data.to_local_box(box).begin, data.image.shape), output);
  }
  const Box local_box = data.to_local_box(compute_central_box(config, params.crop));
  copy_box(data.image, local_box, 0.0F, output.image.data());
  copy_box(data.mask, local_box, kOutsideLabel, output.mask.data());
  copy_box(data.previous_stage_mask, local_box, kOutsideLabel, output.previous_stage_mask.data());
  reorder_patch(output.image, config.patch_size, params.axis_order);
  reorder_patch(output.mask, config.patch_size, params.axis_order);
  reorder_patch(output.previous_stage_mask, config.patch_size, params.axis_order);
}

}  // namespace nnunet
