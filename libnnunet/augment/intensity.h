// The intensity transforms, each applied to one channel of a patch.
#pragma once

#include "augment/patch_params.h"
#include "augment/voxel_pass.h"

namespace nnunet {

constexpr Voxel to_voxel(const Shape& shape) {
  return {static_cast<int>(shape[0]), static_cast<int>(shape[1]), static_cast<int>(shape[2])};
}

// Returns the passes that implement `params`, and appends their lookup tables to `tables`.
std::vector<VoxelPass> plan_intensity_passes(const IntensityParams& params, const Shape& shape,
                                             std::vector<float>& tables);

// Transforms `values` in place. Unless `use_optimized`, every pass runs the per-voxel code, as on a GPU.
void apply_intensity_transform(const IntensityParams& params, const Shape& shape, std::span<float> values,
                               bool use_optimized = true);

std::vector<float> make_gaussian_taps(double sigma);

// Optimized CPU versions, defined in augment/filters.cpp. They skip an axis of length 1.
void apply_gaussian_blur(std::span<float> values, const Shape& shape, const std::array<double, 3>& sigma);
void simulate_low_resolution(std::span<float> values, const Shape& shape, const float* interpolation_table);
void apply_median_filter(std::span<float> values, const Shape& shape, Index window_size);

// Optimized CPU versions, defined in augment/vector_math.cpp.
void add_noise(std::span<float> values, float standard_deviation, std::uint64_t seed);
void apply_power_transform(std::span<float> values, const ClampedLinearMap& base_map, float exponent);

}  // namespace nnunet
