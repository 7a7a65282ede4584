// The factors that convert PET values to body-weight standardised uptake values (SUV), in g/ml.
#pragma once

#include <cmath>
#include <optional>

#include "image/io.h"
#include "image/plugins/dicom_elements.h"

namespace nnunet {

// A missing date or time is NaN.
struct DicomDateTime {
  double epoch_days = NAN;    // since 1970-01-01
  double time_seconds = NAN;  // since midnight
};

// The attributes of one slice. Numbers that are missing or malformed are NaN.
struct PetAttributes {
  std::string units, suv_type, decay_correction, corrections, sex;
  double weight_kg = NAN, height_meters = NAN;                         // kg, m
  double dose_becquerels = NAN, half_life_seconds = NAN;               // Bq, s
  double frame_duration_seconds = NAN, frame_reference_seconds = NAN;  // s
  double philips_suv_factor = NAN, philips_activity_factor = NAN;
  DicomDateTime injection_time, series_time, acquisition_time;
  DicomDateTime vendor_scan_start;  // the time to which Siemens and GE correct the decay
};

// Returns nullopt unless Modality is PT and Units (0054,1001) is present.
std::optional<PetAttributes> read_pet_attributes(const DicomDataSet& header);

// The factors are in the order of `slices`.
SuvConversion compute_suv_conversion(std::span<const PetAttributes> slices);

}  // namespace nnunet
