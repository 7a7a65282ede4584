// Computes SUV factors from PET attributes. Messages omit weights and dates, which describe the patient.
#include "image/plugins/dicom_suv.h"

#include <absl/strings/numbers.h>

#include <chrono>
#include <numbers>

#include "base/text.h"

namespace nnunet {
namespace {

using Tag = DicomDataSet::Tag;

constexpr double kSecondsPerHour = 3600, kSecondsPerDay = 24 * kSecondsPerHour;
constexpr double kMaxHalfLives = 10;                           // from injection to scan
constexpr double kMaxInjectionDelaySeconds = kSecondsPerHour;  // a dynamic scan starts before the injection

double parse_number(std::string_view text) {
  double number = 0;
  return absl::SimpleAtod(text, &number) && std::isfinite(number) ? number : NAN;
}

// Parses YYYYMMDD to days since 1970-01-01, or NaN.
double parse_date(std::string_view text) {
  const int digits = text.size() == 8 ? parse_integer(text).value_or(0) : 0;
  const std::chrono::year_month_day date =
      std::chrono::year(digits / 10000) / (digits / 100 % 100) / (digits % 100);
  return date.ok() ? static_cast<double>(std::chrono::sys_days(date).time_since_epoch().count()) : NAN;
}

// Parses HHMM[SS[.F]], with colons in old files, to seconds since midnight, or NaN. A UTC offset is dropped,
// as the other times have none.
double parse_time(std::string text) {
  std::erase(text, ':');
  text = text.substr(0, text.find_first_of("+-"));
  if (text.size() < 4) return NAN;
  return parse_number(text.substr(0, 2)) * kSecondsPerHour + parse_number(text.substr(2, 2)) * 60 +
         (text.size() > 4 ? parse_number(text.substr(4)) : 0);
}

DicomDateTime parse_date_time(const std::string& text) {
  if (text.size() < 8) return {};
  return {parse_date(text.substr(0, 8)), parse_time(text.substr(8))};
}

// Returns `end - start` in seconds, wrapped to the range -12 to 12 hours if a date is missing.
double subtract_times(const DicomDateTime& end, const DicomDateTime& start) {
  const double seconds = end.time_seconds - start.time_seconds, days = end.epoch_days - start.epoch_days;
  return std::isnan(days) ? std::remainder(seconds, kSecondsPerDay) : days * kSecondsPerDay + seconds;
}

DicomDateTime add_seconds(const DicomDateTime& time, double seconds) {
  return {time.epoch_days, time.time_seconds + seconds};
}

// The time within a frame at which the activity equals its mean over the frame.
double compute_mean_activity_time(const PetAttributes& slice) {
  if (!(slice.frame_duration_seconds > 0)) return 0;
  const double decay_constant = std::numbers::ln2 / slice.half_life_seconds,
               decay_exponent = decay_constant * slice.frame_duration_seconds;
  return std::log(decay_exponent / -std::expm1(-decay_exponent)) / decay_constant;
}

// The time to which DecayCorrection START refers. `earliest_slice` is the slice that was acquired first.
DicomDateTime find_scan_start(const PetAttributes& slice, const PetAttributes& earliest_slice) {
  if (!std::isnan(slice.vendor_scan_start.time_seconds)) return slice.vendor_scan_start;
  // A later reconstruction may have replaced the series time with its own.
  if (!std::isnan(slice.series_time.time_seconds) &&
      !(subtract_times(slice.series_time, earliest_slice.acquisition_time) > 1))
    return slice.series_time;
  if (slice.frame_reference_seconds > 0 && slice.frame_duration_seconds > 0)
    return add_seconds(slice.acquisition_time,
                       compute_mean_activity_time(slice) - slice.frame_reference_seconds);
  return earliest_slice.acquisition_time;
}

double compute_uptake_seconds(const PetAttributes& slice, const DicomDateTime& reference_time) {
  require(!std::isnan(slice.injection_time.time_seconds),
          "RadiopharmaceuticalStartTime (0018,1072) is missing");
  require(!std::isnan(reference_time.time_seconds), "AcquisitionTime (0008,0032) is missing");
  const auto is_plausible = [&](double seconds) {
    return seconds >= -kMaxInjectionDelaySeconds && seconds <= kMaxHalfLives * slice.half_life_seconds;
  };
  const bool has_dates = !std::isnan(reference_time.epoch_days - slice.injection_time.epoch_days);
  if (const double seconds = subtract_times(reference_time, slice.injection_time);
      has_dates && is_plausible(seconds))
    return seconds;
  // The dates are missing, or anonymisation has shifted one. The times of day suffice if the half-life is so
  // short that the scan must have been within a day of the injection.
  require(slice.half_life_seconds < 6 * kSecondsPerHour,
          "the half-life of {:.0f} s needs a valid RadiopharmaceuticalStartDateTime (0018,1078)",
          slice.half_life_seconds);
  double seconds =
      std::remainder(reference_time.time_seconds - slice.injection_time.time_seconds, kSecondsPerDay);
  if (seconds < -kMaxInjectionDelaySeconds) seconds += kSecondsPerDay;
  require(is_plausible(seconds),
          "RadiopharmaceuticalStartTime (0018,1072) is over {} half-lives before the scan, or after it",
          kMaxHalfLives);
  return seconds;
}

double get_weight(const PetAttributes& slice) {
  require(slice.weight_kg > 0, "PatientWeight (0010,1030) is missing");
  return slice.weight_kg;
}

// The factor from Bq/ml to body-weight SUV.
double compute_activity_factor(const PetAttributes& slice, const PetAttributes& earliest_slice) {
  const double weight_grams = 1000 * get_weight(slice);
  require(slice.dose_becquerels > 0, "RadionuclideTotalDose (0018,1074) is missing");
  if (slice.decay_correction == "ADMIN") return weight_grams / slice.dose_becquerels;
  require(slice.decay_correction == "START" || slice.decay_correction == "NONE",
          "DecayCorrection (0054,1102) is {:.16?}; expected START, ADMIN or NONE", slice.decay_correction);
  require(slice.half_life_seconds > 0, "RadionuclideHalfLife (0018,1075) is missing");
  const DicomDateTime reference_time =
      slice.decay_correction == "START"
          ? find_scan_start(slice, earliest_slice)
          : add_seconds(slice.acquisition_time, compute_mean_activity_time(slice));
  return weight_grams / slice.dose_becquerels *
         std::exp2(compute_uptake_seconds(slice, reference_time) / slice.half_life_seconds);
}

// The factor to body-weight SUV from an SUV of `suv_type`, which is normalised by surface area, ideal weight
// or lean body mass.
double compute_suv_type_factor(const PetAttributes& slice, const std::string& suv_type) {
  if (suv_type.empty() || suv_type == "BW") return 1;
  require(slice.height_meters > 0, "SUVType {:.16?} needs PatientSize (0010,1020), which is missing",
          suv_type);
  const double weight = get_weight(slice), height_centimeters = 100 * slice.height_meters;
  if (suv_type == "BSA")
    return 1000 * weight /
           (71.84 * std::pow(weight, 0.425) * std::pow(height_centimeters, 0.725));  // Du Bois
  require(slice.sex == "M" || slice.sex == "F", "SUVType {:.16?} needs a PatientSex (0010,0040) of M or F",
          suv_type);
  const bool is_male = slice.sex == "M";
  if (suv_type == "IBW")
    return weight /
           (is_male ? 48 + 1.06 * (height_centimeters - 152) : 45.5 + 0.91 * (height_centimeters - 152));
  if (suv_type == "LBMJANMA") {
    const double body_mass_index = weight / (slice.height_meters * slice.height_meters);
    return (is_male ? 6680 + 216 * body_mass_index : 8780 + 244 * body_mass_index) / 9270;
  }
  require(suv_type == "LBM" || suv_type == "LBMJAMES128", "SUVType (0054,1006) {:.16?} is not supported",
          suv_type);
  const double coefficient = is_male ? (suv_type == "LBM" ? 120 : 128) : 148;
  return weight / ((is_male ? 1.1 : 1.07) * weight - coefficient * std::pow(weight / height_centimeters, 2));
}

double compute_slice_factor(const PetAttributes& slice, const PetAttributes& earliest_slice) {
  if (slice.units == "GML") return compute_suv_type_factor(slice, slice.suv_type);
  if (slice.units == "CM2ML") return compute_suv_type_factor(slice, "BSA");
  require(slice.corrections.empty() || slice.corrections.contains("ATTN"),
          "CorrectedImage (0028,0051) lists no attenuation correction");
  if (slice.units == "BQML") return compute_activity_factor(slice, earliest_slice);
  require(slice.units == "CNTS", "Units (0054,1001) is {:.16?}; expected BQML, CNTS, GML or CM2ML",
          slice.units);
  if (slice.philips_suv_factor > 0) return slice.philips_suv_factor;
  require(slice.philips_activity_factor > 0,
          "counts need the scale factor (7053,1000) or (7053,1009), and both are missing");
  return slice.philips_activity_factor * compute_activity_factor(slice, earliest_slice);
}

// The element `element` of the block that `creator` has reserved in a private `group`.
std::string get_private_text(const DicomDataSet& header, Tag group, std::string_view creator, Tag element) {
  for (Tag block = 0x10; block <= 0xFF && header.has_element(group << 16 | block); ++block) {
    if (header.get_text(group << 16 | block) == creator)
      return header.get_text(group << 16 | block << 8 | element);
  }
  return {};
}

}  // namespace

std::optional<PetAttributes> read_pet_attributes(const DicomDataSet& header) {
  constexpr Tag kUnits = 0x0054'1001;
  if (header.get_text(tags::kModality) != "PT" || header.get_text(kUnits).empty()) return std::nullopt;
  const std::vector<DicomDataSet> tracers = header.get_items(0x0054'0016);
  const DicomDataSet tracer = tracers.empty() ? DicomDataSet() : tracers[0];
  const auto read_philips_number = [&](Tag element) {
    // Anonymisers often keep these two elements without their creator.
    return parse_number(header.has_element(0x7053'0010)
                            ? get_private_text(header, 0x7053, "Philips PET Private Group", element)
                            : header.get_text(0x7053'1000 | element));
  };
  PetAttributes slice{
      .units = header.get_text(kUnits),
      .suv_type = header.get_text(0x0054'1006),
      .decay_correction = header.get_text(0x0054'1102),
      .corrections = header.get_text(0x0028'0051),
      .sex = header.get_text(0x0010'0040),
      .weight_kg = parse_number(header.get_text(0x0010'1030)),
      .height_meters = parse_number(header.get_text(0x0010'1020)),
      .dose_becquerels = parse_number(tracer.get_text(0x0018'1074)),
      .half_life_seconds = parse_number(tracer.get_text(0x0018'1075)),
      .frame_duration_seconds = parse_number(header.get_text(0x0018'1242)) / 1000,
      .frame_reference_seconds = parse_number(header.get_text(0x0054'1300)) / 1000,
      .philips_suv_factor = read_philips_number(0x00),
      .philips_activity_factor = read_philips_number(0x09),
      .injection_time = parse_date_time(tracer.get_text(0x0018'1078)),
      .series_time = {parse_date(header.get_text(0x0008'0021)), parse_time(header.get_text(0x0008'0031))},
      .acquisition_time = {parse_date(header.get_text(0x0008'0022)),
                           parse_time(header.get_text(0x0008'0032))},
      .vendor_scan_start = parse_date_time(get_private_text(header, 0x0071, "SIEMENS MED PT", 0x22))};
  if (std::isnan(slice.vendor_scan_start.time_seconds))
    slice.vendor_scan_start = parse_date_time(get_private_text(header, 0x0009, "GEMS_PETD_01", 0x0D));
  if (std::isnan(slice.injection_time.time_seconds))
    slice.injection_time = {.time_seconds = parse_time(tracer.get_text(0x0018'1072))};
  // Values that are possible only in grams, centimetres and MBq, which some scanners write.
  if (slice.weight_kg > 1000) slice.weight_kg /= 1000;
  if (slice.height_meters > 3) slice.height_meters /= 100;
  if (slice.dose_becquerels < 10'000) slice.dose_becquerels *= 1e6;
  return slice;
}

SuvConversion compute_suv_conversion(std::span<const PetAttributes> slices) {
  const PetAttributes* earliest_slice = slices.data();
  for (const PetAttributes& slice : slices) {
    if (subtract_times(slice.acquisition_time, earliest_slice->acquisition_time) < 0) earliest_slice = &slice;
  }
  SuvConversion conversion{.units = slices[0].units.substr(0, 16)};
  try {
    for (const PetAttributes& slice : slices) {
      const double factor = compute_slice_factor(slice, *earliest_slice);
      require(std::isfinite(factor) && factor > 0, "the SUV factor is {}; expected a positive, finite value",
              factor);
      conversion.slice_factors.push_back(factor);
    }
  } catch (const Error& error) {
    conversion.slice_factors.clear();
    conversion.error = error.what();
  }
  return conversion;
}

}  // namespace nnunet
