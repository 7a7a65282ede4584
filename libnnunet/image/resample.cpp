#include "image/resample.h"

#include <fmt/ranges.h>

#include <cmath>

#include "base/error.h"
#include "base/statistics.h"
#include "formats/array.h"

namespace nnunet {
namespace {

// The low-resolution axis to resample separately with `order_z`, or -1 if there is none.
int find_separate_axis(const ResamplingRule& rule, const Spacing& input_spacing,
                       const Spacing& output_spacing) {
  const auto is_anisotropic = [&](const Spacing& spacing) {
    return std::ranges::max(spacing) / std::ranges::min(spacing) > rule.anisotropy_threshold;
  };
  if (!rule.force_separate_z.value_or(is_anisotropic(input_spacing) || is_anisotropic(output_spacing)))
    return -1;
  const Spacing& spacing =
      rule.force_separate_z.has_value() || is_anisotropic(input_spacing) ? input_spacing : output_spacing;
  const auto* max_spacing = std::ranges::max_element(spacing);
  return std::ranges::count(spacing, *max_spacing) == 1 ? static_cast<int>(max_spacing - spacing.begin())
                                                        : -1;
}

}  // namespace

AxisTable::AxisTable(Index input_size, Index output_size, int order)
    : input_size(input_size),
      order(input_size == output_size ? 0 : order),
      indices(output_size),
      fractions(output_size) {
  const double scale = static_cast<double>(input_size) / static_cast<double>(output_size);
  for (Index i = 0; i < output_size; ++i) {
    double position = scale * (static_cast<double>(i) + 0.5) - 0.5;
    if (this->order == 0) position = std::floor(position + 0.5);
    // Cubic positions are not clamped: the spline is evaluated on the signal padded with its edge values.
    if (this->order != 3) position = std::clamp(position, 0.0, static_cast<double>(input_size - 1));
    indices[i] = static_cast<std::int32_t>(std::floor(position));
    fractions[i] = position - indices[i];
  }
}

Resampling::Resampling(const ResamplingRule& rule, const Shape& input_shape, const Shape& output_shape,
                       const Spacing& input_spacing, const Spacing& output_spacing)
    : separate_axis(find_separate_axis(rule, input_spacing, output_spacing)), tiebreak(rule.tiebreak) {
  for (int axis = 0; axis < 3; ++axis) {
    axes[axis] =
        AxisTable(input_shape[axis], output_shape[axis], axis == separate_axis ? rule.order_z : rule.order);
  }
}

Shape compute_resampled_shape(const Shape& shape, const Spacing& input_spacing,
                              const Spacing& output_spacing) {
  std::array<double, 3> unrounded_shape{};
  for (int axis = 0; axis < 3; ++axis)
    unrounded_shape[axis] =
        std::max(1.0, input_spacing[axis] / output_spacing[axis] * static_cast<double>(shape[axis]));
  require(unrounded_shape[0] * unrounded_shape[1] * unrounded_shape[2] <= kMaxElementCount &&
              std::ranges::max(unrounded_shape) < INT32_MAX,
          ErrorCode::limit_exceeded,
          "resampling to spacing {::.4g} would turn shape {} into {::.0f}, which is too large; is the "
          "image spacing {::.4g} in the wrong unit?",
          output_spacing, shape, unrounded_shape, input_spacing);
  return {round_to_even(unrounded_shape[0]), round_to_even(unrounded_shape[1]),
          round_to_even(unrounded_shape[2])};
}

}  // namespace nnunet
