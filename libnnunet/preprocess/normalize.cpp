#include "preprocess/normalize.h"

#include "base/vectorize.h"
#include "runtime/parallel.h"

namespace nnunet {
namespace {

constexpr Index kChunkSize = 1 << 18;
constexpr double kMinStandardDeviation = 1e-8;

struct CenteredSums {
  double count = 0, sum = 0, sum_of_squares = 0;
};

NNUNET_VECTORIZED CenteredSums compute_centered_sums(double center, const float* values, const Label* mask,
                                                     Index size) {
  double count = 0, sum = 0, squares = 0;
#pragma omp simd reduction(+ : count, sum, squares)
  for (Index i = 0; i < size; ++i) {
    const double weight = mask == nullptr || mask[i] >= 0 ? 1 : 0, offset = (values[i] - center) * weight;
    count += weight;
    sum += offset;
    squares += offset * offset;
  }
  return {count, sum, squares};
}

struct NormalizationParams {
  float clip_min = -INFINITY, clip_max = INFINITY, center = 0, divisor = 1;
};

NNUNET_VECTORIZED void apply_normalization(NormalizationParams params, float* values, const Label* mask,
                                           Index size) {
  for (Index i = 0; i < size; ++i) {
    const float normalized_value =
        (std::min(std::max(values[i], params.clip_min), params.clip_max) - params.center) / params.divisor;
    values[i] = mask == nullptr || mask[i] >= 0 ? normalized_value : values[i];
  }
}

const Label* get_mask_pointer(std::span<const Label> mask, Index begin) {
  return mask.empty() ? nullptr : mask.data() + begin;
}

NormalizationParams compute_z_score_params(std::span<const float> values, std::span<const Label> mask) {
  // Subtracting a value near the mean avoids cancellation in the variance.
  const double center = values[values.size() / 2];
  std::vector<CenteredSums> chunk_sums(ceil_div(std::ssize(values), kChunkSize));
  parallel_for_chunks(std::ssize(values), kChunkSize, [&](Index begin, Index end) {
    chunk_sums[begin / kChunkSize] =
        compute_centered_sums(center, values.data() + begin, get_mask_pointer(mask, begin), end - begin);
  });
  CenteredSums total_sums;
  for (const CenteredSums& partial_sums : chunk_sums)
    total_sums = {total_sums.count + partial_sums.count, total_sums.sum + partial_sums.sum,
                  total_sums.sum_of_squares + partial_sums.sum_of_squares};
  if (total_sums.count == 0) return {};
  const double mean = total_sums.sum / total_sums.count,
               standard_deviation =
                   std::sqrt(std::max(0.0, total_sums.sum_of_squares / total_sums.count - mean * mean));
  return {.center = static_cast<float>(center + mean),
          .divisor = static_cast<float>(std::max(standard_deviation, kMinStandardDeviation))};
}

NormalizationParams compute_normalization_params(std::span<const float> values, NormalizationScheme scheme,
                                                 const IntensityStatistics& training_statistics,
                                                 std::span<const Label> mask) {
  if (scheme == NormalizationScheme::z_score) return compute_z_score_params(values, mask);
  if (scheme == NormalizationScheme::ct) {
    require(std::isfinite(training_statistics.percentile_00_5 + training_statistics.percentile_99_5 +
                          training_statistics.mean + training_statistics.standard_deviation),
            "CT normalisation needs finite intensity properties, but the plans have percentile_00_5 {}, "
            "percentile_99_5 {}, mean {} and std {}",
            training_statistics.percentile_00_5, training_statistics.percentile_99_5,
            training_statistics.mean, training_statistics.standard_deviation);
    return {static_cast<float>(training_statistics.percentile_00_5),
            static_cast<float>(training_statistics.percentile_99_5),
            static_cast<float>(training_statistics.mean),
            static_cast<float>(std::max(training_statistics.standard_deviation, kMinStandardDeviation))};
  }
  const auto [min_value, max_value] = std::ranges::minmax(values);
  if (scheme == NormalizationScheme::rescale_to_01)
    return {.center = min_value, .divisor = std::max<float>(max_value - min_value, kMinStandardDeviation)};
  require(min_value >= 0 && max_value <= 255,
          "an RGB channel must lie within 0 to 255, and this one spans {} to {}", min_value, max_value);
  return {.divisor = 255};
}

}  // namespace

void normalize_channel(std::span<float> values, NormalizationScheme scheme,
                       const IntensityStatistics& training_statistics, std::span<const Label> mask) {
  if (scheme == NormalizationScheme::none) return;
  if (scheme != NormalizationScheme::z_score) mask = {};
  const NormalizationParams params = compute_normalization_params(values, scheme, training_statistics, mask);
  parallel_for_chunks(std::ssize(values), kChunkSize, [&](Index begin, Index end) {
    apply_normalization(params, values.data() + begin, get_mask_pointer(mask, begin), end - begin);
  });
}

}  // namespace nnunet
