// The plans describe only the labelled foreground, and a scan may be cropped to any tissue. Values outside
// the training range are therefore not enough to reject a scan. It is rejected only if its histogram has a
// pattern that is characteristic of other units.
#include "preprocess/units.h"

#include <algorithm>

#include "base/text.h"
#include "runtime/parallel.h"

namespace nnunet {
namespace {

constexpr Index kSampleSize = 1 << 14;
constexpr double kMaxSuv = 250;               // upper bound on the 99th percentile of a scan in SUV
constexpr double kMaxTissueValue = 5000;      // above bone in HU, with or without `kCtOffset`
constexpr double kMaxStandardizedValue = 16;  // upper bound on z-scores and on values scaled to 0..1
constexpr double kCtOffset = 1024;

// A sorted sample of up to `kSampleSize` voxels, distributed over a whole channel.
class IntensitySample {
 public:
  explicit IntensitySample(std::span<const float> channel) {
    constexpr Index kPrimeStride = 2'654'435'761;  // prime, to avoid aliasing with rows or slices
    const Index size = std::ssize(channel);
    for (Index i = 0; i < std::min(size, kSampleSize); ++i)
      values_.push_back(channel[size <= kSampleSize ? i : i * kPrimeStride % size]);
    std::ranges::sort(values_);
    for (const float value : values_) {
      if (value != values_.front() && value != 0) content_values_.push_back(value);
    }
  }

  double get_min() const { return values_.front(); }
  double get_max() const { return values_.back(); }
  bool is_blank() const { return content_values_.empty() && get_min() == get_max(); }
  bool has_fractions() const {
    return std::ranges::any_of(values_, [](float value) { return value != std::trunc(value); });
  }

  // The next two methods exclude padding and background: values equal to the minimum or to 0.
  double get_quantile(double probability) const {
    if (content_values_.empty()) return get_max();
    return content_values_[static_cast<std::size_t>(probability *
                                                    static_cast<double>(content_values_.size() - 1))];
  }
  double count_content_values(double min_value, double max_value) const {
    return count_values(content_values_, min_value, max_value);
  }

  double get_fraction(double min_value, double max_value) const {
    return count_values(values_, min_value, max_value) / static_cast<double>(values_.size());
  }

 private:
  static double count_values(const std::vector<float>& sorted_values, double min_value, double max_value) {
    return static_cast<double>(std::ranges::upper_bound(sorted_values, max_value) -
                               std::ranges::lower_bound(sorted_values, min_value));
  }

  std::vector<float> values_, content_values_;
};

bool is_trained_on_suv(const IntensityStatistics& training_statistics, std::string_view channel_name) {
  const std::string name = to_lower_case(channel_name);
  if (name.contains("bq")) return false;
  const bool has_pet_name = name.contains("suv") || name.contains("pet") || name == "pt";
  if (!std::isfinite(training_statistics.median + training_statistics.percentile_00_5 +
                     training_statistics.percentile_99_5 + training_statistics.min))
    return name.contains("suv");
  // autoPET names its SUV channel "CT" to get that normalisation, so the statistics must suffice.
  return training_statistics.percentile_00_5 > -1 && training_statistics.percentile_99_5 < 2 * kMaxSuv &&
         (has_pet_name ? training_statistics.median < 100
                       : training_statistics.median < 20 && training_statistics.min > -100);
}

// Soft tissue is the only narrow peak in a CT histogram. `water_value` is the value that represents 0 HU.
bool has_soft_tissue_peak(const IntensitySample& sample, double water_value) {
  const double peak_count = sample.count_content_values(water_value - 125, water_value + 125);
  return peak_count >= 20 &&
         peak_count >= 3 * sample.count_content_values(water_value + 175, water_value + 425) &&
         peak_count >= 3 * sample.count_content_values(water_value - 425, water_value - 175) &&
         peak_count >= 0.05 * sample.count_content_values(-INFINITY, INFINITY);
}

// Each find_* function below returns the likely cause of a unit mismatch, or "" if it detects none.

std::string_view find_offset_mismatch(const IntensitySample& sample,
                                      const IntensityStatistics& training_statistics) {
  const bool is_trained_on_hounsfield =
      training_statistics.median < 700 &&
      (training_statistics.min < -100 || training_statistics.percentile_00_5 < -10 ||
       training_statistics.max < 850);
  const bool is_trained_with_offset =
      training_statistics.min >= -50 && training_statistics.max >= 850 && training_statistics.median < 1600 &&
      (training_statistics.percentile_00_5 > 700 || std::abs(training_statistics.median - kCtOffset) < 125);
  // Air, lung and fat are negative in HU. With the offset, only padding is.
  const double negative_fraction = sample.count_content_values(-1100, -40) /
                                   std::max(1.0, sample.count_content_values(-INFINITY, INFINITY));
  const bool has_offset_peak = has_soft_tissue_peak(sample, kCtOffset);
  if (is_trained_on_hounsfield && has_offset_peak && negative_fraction < 0.01)
    return "the scan appears to be in HU + 1024, and the model was trained on HU";
  const bool has_negative_values = negative_fraction > 0.02 || sample.get_fraction(-1100, -900) > 0.02;
  if (is_trained_with_offset && has_negative_values && has_soft_tissue_peak(sample, 0) && !has_offset_peak)
    return "the scan appears to be in HU, and the model was trained on HU + 1024";
  return {};
}

std::string_view find_excessive_scale(const IntensitySample& sample,
                                      const IntensityStatistics& training_statistics, bool is_suv) {
  constexpr std::string_view kCause = "the scan's values are far larger than the training values";
  const double magnitude = std::max(-sample.get_quantile(0.01), sample.get_quantile(0.99));
  const double typical_limit =
                   std::max(-training_statistics.percentile_00_5, training_statistics.percentile_99_5),
               limit = std::max(-training_statistics.min, training_statistics.max);
  const bool is_trained_on_bytes = training_statistics.min >= 0 && training_statistics.max == 255;
  if (is_trained_on_bytes && (magnitude > 2 * limit || sample.get_min() < -limit)) return kCause;
  if (magnitude <= 10 * typical_limit) return {};
  if (is_suv && limit > 1.5) return magnitude > kMaxSuv ? kCause : "";
  if (typical_limit <= kMaxStandardizedValue) return magnitude > 2 * limit ? kCause : "";
  // Air, bone and metal are far outside the foreground range of a model for soft tissue.
  return sample.get_quantile(0.75) > std::max({kMaxTissueValue, 10 * typical_limit, limit}) ? kCause : "";
}

std::string_view find_reduced_scale(const IntensitySample& sample,
                                    const IntensityStatistics& training_statistics,
                                    std::span<const float> channel, bool is_ct) {
  constexpr std::string_view kCause = "the scan's values are far smaller than the training values";
  const double typical_limit =
      std::max(-training_statistics.percentile_00_5, training_statistics.percentile_99_5);
  if (typical_limit <= 2 * kMaxStandardizedValue) return {};
  if (training_statistics.median > 2000 &&
      50 * std::max(-sample.get_min(), sample.get_quantile(0.99)) < training_statistics.median &&
      sample.has_fractions())
    return kCause;
  if (sample.get_min() < -kMaxStandardizedValue || sample.get_max() > 255) return {};
  // A dark 8-bit image also has small values, but they are integers.
  const bool may_be_standardized =
      sample.get_max() <= kMaxStandardizedValue && (is_ct || sample.has_fractions());
  const bool may_be_windowed = is_ct && sample.get_min() >= 0 &&
                               (training_statistics.min < -10 || training_statistics.percentile_99_5 > 255);
  if (!may_be_standardized && !may_be_windowed) return {};

  const auto [min, max] = std::ranges::minmax(channel);  // the sample can miss outliers
  if (may_be_standardized && std::max(-min, max) <= 2 * kMaxStandardizedValue &&
      4 * (sample.get_max() - sample.get_min()) <
          std::max(training_statistics.percentile_99_5 - training_statistics.percentile_00_5, typical_limit))
    return kCause;
  // Soft tissue in HU can also lie within 0..255, but it neither spans that whole range nor has the peak at 0
  // that air has after windowing.
  const bool has_air_at_zero = (max >= 64 || (training_statistics.min < -10 && sample.has_fractions())) &&
                               sample.get_fraction(0, 4) >= 0.05;
  const bool fills_byte_range = min == 0 && max >= 254;
  if (may_be_windowed && min >= 0 && max <= 255 && (fills_byte_range || has_air_at_zero))
    return "the scan appears to be rescaled to within 0..255";
  return {};
}

std::string find_unit_mismatch(std::span<const float> channel, const IntensityStatistics& training_statistics,
                               NormalizationScheme scheme, bool is_suv) {
  if (!std::isfinite(training_statistics.min + training_statistics.percentile_00_5 +
                     training_statistics.median + training_statistics.percentile_99_5 +
                     training_statistics.max))
    return {};
  const IntensitySample sample(channel);
  if (sample.is_blank()) return {};
  std::string_view cause = find_excessive_scale(sample, training_statistics, is_suv);
  const bool is_ct = scheme == NormalizationScheme::ct;
  if (cause.empty() && !is_suv) cause = find_reduced_scale(sample, training_statistics, channel, is_ct);
  if (cause.empty() && !is_suv && is_ct) cause = find_offset_mismatch(sample, training_statistics);
  return std::string(cause);
}

void convert_to_suv(Image& image, const SuvConversion& conversion) {
  const Shape& shape = image.shape;
  const std::vector<double>& factors = conversion.slice_factors;
  parallel_for(shape[0], [&](Index z) {
    for (Index y = 0; y < shape[1]; ++y) {
      float* row = image.get_row(conversion.channel_index, z, y);
      for (Index x = 0; x < shape[2]; ++x)
        row[x] = static_cast<float>(row[x] * factors[Shape{z, y, x}[conversion.slice_axis]]);
    }
  });
}

}  // namespace

void match_training_units(Scan& scan, const Plans& plans, const Configuration& configuration,
                          std::span<const std::string> channel_names, bool trust_intensities) {
  const std::vector<SuvConversion> conversions = std::exchange(scan.suv_conversions, {});
  const Index channel_count =
      std::min({scan.image.channel_count, std::ssize(configuration.normalization_schemes),
                std::ssize(plans.intensities), std::ssize(channel_names)});
  for (Index c = 0; c < channel_count; ++c) {
    const IntensityStatistics& training_statistics = plans.intensities[c];
    const bool is_suv = is_trained_on_suv(training_statistics, channel_names[c]);
    std::string cause;
    const auto conversion = std::ranges::find(conversions, c, &SuvConversion::channel_index);
    const bool needs_conversion = is_suv && conversion != conversions.end();
    if (needs_conversion && conversion->error.empty()) {
      convert_to_suv(scan.image, *conversion);
    } else if (needs_conversion) {
      cause = fmt::format("the model was trained on SUV, and the PET in Units {:?} cannot be converted: {}",
                          conversion->units, conversion->error);
    }
    const NormalizationScheme scheme = configuration.normalization_schemes[c];
    const bool is_unit_invariant =
        scheme == NormalizationScheme::z_score || scheme == NormalizationScheme::rescale_to_01;
    if (trust_intensities || is_unit_invariant) continue;
    if (cause.empty())
      cause = find_unit_mismatch(scan.image.get_channel(c), training_statistics, scheme, is_suv);
    if (cause.empty()) continue;
    const auto [min, max] = std::ranges::minmax(scan.image.get_channel(c));
    fail(
        "channel {} ({}) spans {:.5g} to {:.5g}, but the model's training foreground spanned {:.5g} to "
        "{:.5g} (99% within {:.5g} to {:.5g}); {}; "
        "convert the scan to the model's units, or pass `trust_intensities`",
        c, channel_names[c], min, max, training_statistics.min, training_statistics.max,
        training_statistics.percentile_00_5, training_statistics.percentile_99_5, cause);
  }
}

}  // namespace nnunet
