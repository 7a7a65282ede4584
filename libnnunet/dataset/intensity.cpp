#include "dataset/intensity.h"

#include <hwy/contrib/sort/vqsort.h>

#include <algorithm>

namespace nnunet {
namespace {

using StatisticField = double IntensityStatistics::*;
constexpr std::array<std::pair<const char*, StatisticField>, 7> kStatisticFields{
    {{"max", &IntensityStatistics::max},
     {"mean", &IntensityStatistics::mean},
     {"median", &IntensityStatistics::median},
     {"min", &IntensityStatistics::min},
     {"percentile_00_5", &IntensityStatistics::percentile_00_5},
     {"percentile_99_5", &IntensityStatistics::percentile_99_5},
     {"std", &IntensityStatistics::standard_deviation}}};

}  // namespace

Json to_json(std::span<const IntensityStatistics> channels) {
  Json json = Json::object();
  for (std::size_t c = 0; c < channels.size(); ++c) {
    for (const auto& [key, statistic] : kStatisticFields)
      json[std::to_string(c)][key] = channels[c].*statistic;
  }
  return json;
}

std::vector<IntensityStatistics> intensities_from_json(const Json& channels) {
  std::vector<IntensityStatistics> statistics(channels.size());
  for (std::size_t c = 0; c < statistics.size(); ++c) {
    for (const auto& [key, statistic] : kStatisticFields)
      statistics[c].*statistic =
          get_json_field<double>(get_json_member(channels, std::to_string(c)), key, NAN);
  }
  return statistics;
}

IntensitySummary::IntensitySummary(Buffer<float> values, Index capacity) {
  if (values.empty()) return;
  hwy::VQSort(values.data(), values.size(), hwy::SortAscending());
  const Index value_count = std::ssize(values);
  min = values.front();
  max = values.back();
  double sum_of_squares = 0;
  const double center = values[value_count / 2];
  Index distinct_count = 0;
  for (Index i = 0; i < value_count; ++i) {
    const double offset = values[i] - center;
    mean += offset;
    sum_of_squares += offset * offset;
    distinct_count += i == 0 || values[i] != values[i - 1] ? 1 : 0;
  }
  mean /= static_cast<double>(value_count);
  variance = sum_of_squares / static_cast<double>(value_count) - mean * mean;
  mean += center;

  for (Index begin = 0, end = 0; begin < value_count; begin = end) {
    // Each point represents a run of sorted values. CT normalisation clips at the 0.5th and 99.5th
    // percentiles, so the runs are 8 times shorter in the tails.
    const bool is_in_tail = std::min(begin, value_count - begin) < value_count / 32;
    end = distinct_count > capacity
              ? std::min(value_count, begin + ceil_div(value_count, capacity * (is_in_tail ? 8 : 1)))
              : std::upper_bound(values.begin() + begin, values.end(), values[begin]) - values.begin();
    points.push_back(
        {values[(begin + end) / 2], static_cast<float>(end - begin) / static_cast<float>(value_count)});
  }
}

IntensityStatistics pool_intensity_summaries(std::span<const IntensitySummary> case_summaries) {
  IntensityStatistics statistics;
  std::vector<IntensitySummary::Point> points;
  double case_count = 0, sum = 0, variance_sum = 0;
  for (const IntensitySummary& summary : case_summaries) {
    if (summary.points.empty()) continue;
    points.append_range(summary.points);
    statistics.min = std::fmin(statistics.min, summary.min);
    statistics.max = std::fmax(statistics.max, summary.max);
    sum += summary.mean;
    ++case_count;
  }
  if (points.empty()) return statistics;
  statistics.mean = sum / case_count;
  for (const IntensitySummary& summary : case_summaries) {
    if (!summary.points.empty())
      variance_sum += summary.variance + (summary.mean - statistics.mean) * (summary.mean - statistics.mean);
  }
  statistics.standard_deviation = std::sqrt(variance_sum / case_count);

  std::ranges::stable_sort(points, {}, &IntensitySummary::Point::value);
  const auto compute_quantile = [&](double fraction) {
    double cumulative_fraction = 0;
    for (const auto& point : points) {
      cumulative_fraction += point.fraction;
      if (cumulative_fraction >= fraction * case_count) return point.value;
    }
    return points.back().value;
  };
  statistics.percentile_00_5 = compute_quantile(0.005);
  statistics.median = compute_quantile(0.5);
  statistics.percentile_99_5 = compute_quantile(0.995);
  return statistics;
}

}  // namespace nnunet
