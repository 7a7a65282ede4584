// Foreground intensity statistics of a dataset. Every case has the same weight, regardless of its voxel
// count.
#pragma once

#include <span>

#include "formats/json.h"

namespace nnunet {

struct IntensityStatistics {
  double min = NAN, max = NAN, mean = NAN, standard_deviation = NAN, median = NAN;
  double percentile_00_5 = NAN, percentile_99_5 = NAN;
};

// Convert to and from the JSON value of "foreground_intensity_properties_per_channel".
Json to_json(std::span<const IntensityStatistics> channels);
std::vector<IntensityStatistics> intensities_from_json(const Json& channels);

// A bounded-size summary of one case's intensities. The moments are exact. The quantiles are exact unless
// there are more than `capacity` distinct values.
struct IntensitySummary {
  struct Point {
    float value;
    float fraction;  // of the case's voxels that this point represents
  };
  std::vector<Point> points;
  double min = 0, max = 0, mean = 0, variance = 0;

  IntensitySummary() = default;
  IntensitySummary(Buffer<float> values, Index capacity);
};

// Combines the summaries of all cases. Cases without foreground are skipped.
IntensityStatistics pool_intensity_summaries(std::span<const IntensitySummary> case_summaries);

}  // namespace nnunet
