// Rounding, percentiles and means, with NumPy's definitions.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "base/index.h"

namespace nnunet {

// Rounds ties to the even integer, as Python's round() does.
inline Index round_to_even(double value) { return static_cast<Index>(std::nearbyint(value)); }

// Interpolates linearly, as numpy.percentile does. Returns NaN if `values` is empty.
inline double compute_percentile(std::vector<double> values, double percent) {
  if (values.empty()) return NAN;
  std::ranges::sort(values);
  const double position = percent / 100 * static_cast<double>(values.size() - 1);
  const auto lower_index = static_cast<std::size_t>(position);
  const double lower_value = values[lower_index],
               upper_value = values[std::min(lower_index + 1, values.size() - 1)];
  const double fraction = position - static_cast<double>(lower_index);
  return fraction < 0.5 ? lower_value + (upper_value - lower_value) * fraction
                        : upper_value - (upper_value - lower_value) * (1 - fraction);
}

inline double compute_median(std::vector<double> values) { return compute_percentile(std::move(values), 50); }

// The mean of the values that are not NaN, or NaN if there are none.
inline double compute_nan_mean(std::span<const double> values) {
  double sum = 0, value_count = 0;
  for (const double value : values) {
    if (std::isnan(value)) continue;
    sum += value;
    ++value_count;
  }
  return value_count > 0 ? sum / value_count : NAN;
}

}  // namespace nnunet
