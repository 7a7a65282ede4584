// Converts the sampled parameters of an intensity transform to a sequence of VoxelPass.
#include <numeric>

#include "augment/intensity.h"
#include "base/statistics.h"
#include "image/resample.h"

namespace nnunet {
namespace {

using Kind = VoxelPass::Kind;

std::vector<VoxelPass> plan_blur_passes(const Shape& shape, const std::array<double, 3>& sigma,
                                        std::vector<float>& tables) {
  std::vector<VoxelPass> passes;
  for (int axis = shape[0] > 1 ? 0 : 1; axis < 3; ++axis) {
    const std::vector<float> taps = make_gaussian_taps(sigma[axis]);
    passes.push_back({.kind = Kind::blur,
                      .axis = axis,
                      .radius = static_cast<int>(taps.size() / 2),
                      .table_offset = std::ssize(tables)});
    tables.append_range(taps);
  }
  return passes;
}

// Simulates low resolution: nearest-neighbor downsampling by `scale`, then linear upsampling.
VoxelPass plan_low_resolution_pass(const Shape& shape, const std::array<double, 3>& scale,
                                   std::vector<float>& tables) {
  const VoxelPass pass{.kind = Kind::low_resolution, .table_offset = std::ssize(tables)};
  for (int axis = 0; axis < 3; ++axis) {
    const Index downsampled_length =
        std::max<Index>(1, round_to_even(static_cast<double>(shape[axis]) * scale[axis]));
    const AxisTable downsampling(shape[axis], downsampled_length, 0),
        upsampling(downsampled_length, shape[axis], 1);
    for (Index i = 0; i < shape[axis]; ++i) {
      tables.insert(tables.end(), {static_cast<float>(downsampling.indices[upsampling.indices[i]]),
                                   static_cast<float>(downsampling.indices[upsampling.get_next_index(i)]),
                                   static_cast<float>(upsampling.fractions[i])});
    }
  }
  return pass;
}

std::vector<VoxelPass> plan_rectangle_passes(const Shape& shape, Index rectangle_count, Random& random) {
  std::vector<VoxelPass> passes;
  for (; rectangle_count > 0; --rectangle_count) {
    VoxelPass pass{Kind::measure_box};
    for (int axis = 0; axis < 3; ++axis) {
      const Index min_size = std::max<Index>(1, shape[axis] / 10);
      const Index size = min_size + random.uniform_int(std::max<Index>(0, shape[axis] / 3 - min_size));
      pass.begin[axis] = static_cast<int>(random.uniform_int(shape[axis] - size + 1));
      pass.end[axis] = pass.begin[axis] + static_cast<int>(size);
    }
    passes.insert(passes.end(), 2, pass);
    passes.back().kind = Kind::fill_box;
  }
  return passes;
}

// A separable Gaussian of random width, centered in or near the patch and rescaled to [0, 1] within it.
VoxelPass plan_gaussian_pass(Kind kind, float value, const Shape& shape, Random& random,
                             std::vector<float>& tables) {
  const VoxelPass pass{.kind = kind, .value = value, .table_offset = std::ssize(tables)};
  float min_value = 1, max_value = 1;
  for (int axis = 0; axis < 3; ++axis) {
    const auto length = static_cast<double>(shape[axis]);
    const double center = random.uniform(-0.5, 1.5) * length;
    const double width =
        std::exp(random.uniform(std::log(std::max(1.0, std::floor(length / 6))), std::log(length))) *
        std::numbers::sqrt2;
    for (Index i = 0; i < shape[axis]; ++i) {
      const double offset = static_cast<double>(i) - center;
      tables.push_back(
          static_cast<float>(std::erf((offset + 0.5) / width) - std::erf((offset - 0.5) / width)));
    }
    const auto [profile_min, profile_max] = std::ranges::minmax(std::span(tables).last(shape[axis]));
    min_value *= profile_min;
    max_value *= profile_max;
  }
  const float scale = 1 / std::max(max_value - min_value, 1e-30F);
  tables.insert(tables.end(), {scale, -scale * min_value});
  return pass;
}

}  // namespace

std::vector<float> make_gaussian_taps(double sigma) {
  const Index radius = round_to_even((6 * sigma + 0.5 - 1) / 2);
  std::vector<float> taps;
  for (Index i = -radius; i <= radius; ++i)
    taps.push_back(static_cast<float>(std::exp(-static_cast<double>(i * i) / (2 * sigma * sigma))));
  const float sum = std::reduce(taps.begin(), taps.end());
  for (float& tap : taps) tap /= sum;
  return taps;
}

std::vector<VoxelPass> plan_intensity_passes(const IntensityParams& params, const Shape& shape,
                                             std::vector<float>& tables) {
  const auto value = static_cast<float>(params.values[0]);
  Random random{params.seed};
  switch (params.transform) {
    case IntensityTransform::noise:
      return {{.kind = Kind::noise, .value = value, .seed = params.seed}};
    case IntensityTransform::blur:
      return plan_blur_passes(shape, params.values, tables);
    case IntensityTransform::median:
      return {{Kind::median, value}};
    case IntensityTransform::offset:
      return {{Kind::add, value * static_cast<float>(random.normal())}};
    case IntensityTransform::brightness:
      return {{Kind::multiply, value}};
    case IntensityTransform::contrast:
      return {{Kind::contrast, value}};
    case IntensityTransform::unclipped_contrast:
      return {{Kind::unclipped_contrast, value}};
    case IntensityTransform::low_resolution:
      return {plan_low_resolution_pass(shape, params.values, tables)};
    case IntensityTransform::gamma:
      return {{Kind::power, value}, {Kind::restore_moments, 1}};
    case IntensityTransform::inverted_gamma:
      return {{Kind::inverted_power, value}, {Kind::restore_moments, -1}};
    case IntensityTransform::rectangles:
      return plan_rectangle_passes(shape, static_cast<Index>(value), random);
    case IntensityTransform::gradient:
      return {plan_gaussian_pass(Kind::add_gaussian, random.bernoulli(0.5) ? value : -value, shape, random,
                                 tables)};
    case IntensityTransform::local_gamma:
      return {plan_gaussian_pass(Kind::local_power, value, shape, random, tables)};
    case IntensityTransform::sharpening:
      return {{Kind::sharpen, value}};
  }
  return {};
}

}  // namespace nnunet
