#include "augment/intensity.h"

#include <utility>
#include "base/vectorize.h"

namespace nnunet {
namespace {

using Kind = VoxelPass::Kind;

NNUNET_VECTORIZED Moments compute_moments(std::span<const float> values) {
  constexpr Index kChunkSize = 4096;  // float sums of this many values are accurate enough
  const float pivot = values[values.size() / 2];
  const float* data = values.data();
  float low = pivot, high = pivot;
  double total = 0, total_squares = 0;
  for (Index begin = 0; begin < std::ssize(values); begin += kChunkSize) {
    float sum = 0, squares = 0;
    const Index end = std::min(std::ssize(values), begin + kChunkSize);
#pragma omp simd reduction(min : low) reduction(max : high) reduction(+ : sum, squares)
    for (Index i = begin; i < end; ++i) {
      low = data[i] < low ? data[i] : low;
      high = data[i] > high ? data[i] : high;
      sum += data[i] - pivot;
      squares += (data[i] - pivot) * (data[i] - pivot);
    }
    total += sum;
    total_squares += squares;
  }
  const auto value_count = static_cast<double>(values.size());
  const double variance =
      std::max(0.0, total_squares - total * total / value_count) / std::max(value_count - 1, 1.0);
  return {low, high, static_cast<float>(pivot + total / value_count),
          static_cast<float>(std::sqrt(variance))};
}

NNUNET_VECTORIZED void apply_linear_map(std::span<float> values, const ClampedLinearMap linear_map) {
  for (float& value : values)
    value = std::min(std::max(value * linear_map.scale + linear_map.shift, linear_map.min_value),
                     linear_map.max_value);
}

template <class Visitor>
void for_each_voxel(const Voxel& begin, const Voxel& end, Visitor visit) {
  for (int z = begin[0]; z < end[0]; ++z) {
    for (int y = begin[1]; y < end[1]; ++y) {
      for (int x = begin[2]; x < end[2]; ++x) visit(Voxel{z, y, x});
    }
  }
}

Moments compute_pass_moments(const VoxelPass& pass, const Voxel& size, std::span<const float> values) {
  if (pass.kind != Kind::fill_box) return compute_moments(values);
  std::vector<float> box_values;
  for_each_voxel(pass.begin, pass.end,
                 [&](const Voxel& voxel) { box_values.push_back(ChannelView{values.data(), size}[voxel]); });
  return compute_moments(box_values);
}

bool try_optimized_pass(const VoxelPass& pass, const ClampedLinearMap& linear_map, const Shape& shape,
                        const float* tables, std::span<float> values) {
  if (pass.is_linear()) {
    apply_linear_map(values, linear_map);
  } else if (pass.kind == Kind::power || pass.kind == Kind::inverted_power) {
    apply_power_transform(values, linear_map, pass.value);
  } else if (pass.kind == Kind::noise) {
    add_noise(values, pass.value, pass.seed);
  } else if (pass.kind == Kind::low_resolution) {
    simulate_low_resolution(values, shape, tables + pass.table_offset);
  } else if (pass.kind == Kind::median) {
    apply_median_filter(values, shape, static_cast<Index>(pass.value));
  } else {
    return pass.kind == Kind::measure_box;
  }
  return true;
}

}  // namespace

void apply_intensity_transform(const IntensityParams& params, const Shape& shape, std::span<float> values,
                               bool use_optimized) {
  if (use_optimized && params.transform == IntensityTransform::blur)
    return apply_gaussian_blur(values, shape, params.values);
  const Voxel size = to_voxel(shape);
  std::vector<float> tables;
  Moments moments{}, previous_moments{};
  for (const VoxelPass& pass : plan_intensity_passes(params, shape, tables)) {
    if (pass.needs_moments())
      previous_moments = std::exchange(moments, compute_pass_moments(pass, size, values));
    if (use_optimized && try_optimized_pass(pass, pass.get_linear_map(moments, previous_moments), shape,
                                            tables.data(), values))
      continue;
    const Buffer<float> input_values(values.begin(), values.end());
    const ChannelView input{input_values.data(), size};
    const bool is_box_only = use_optimized && pass.kind == Kind::fill_box;
    for_each_voxel(is_box_only ? pass.begin : Voxel{}, is_box_only ? pass.end : size,
                   [&](const Voxel& voxel) {
                     values[input.get_index(voxel)] =
                         pass.compute_voxel(input, voxel, tables.data(), moments, previous_moments);
                   });
  }
}

}  // namespace nnunet
