#include "preprocess/units.h"

#include "helpers/helpers.h"

namespace nnunet {
namespace {

using testing::ElementsAre;

constexpr IntensityStatistics kLiver{
    .min = -1000, .max = 3000, .median = 101, .percentile_00_5 = -17, .percentile_99_5 = 201};
constexpr IntensityStatistics kHemorrhage{
    .min = -30, .max = 300, .median = 55, .percentile_00_5 = 18, .percentile_99_5 = 90};
constexpr IntensityStatistics kOffsetCt{
    .min = 0, .max = 6293, .median = 1042, .percentile_00_5 = 909, .percentile_99_5 = 2652};
constexpr IntensityStatistics kSuv{
    .min = -0.2, .max = 280, .median = 4, .percentile_00_5 = 1, .percentile_99_5 = 51};
constexpr IntensityStatistics kBecquerel{
    .min = 0, .max = 9e5, .median = 12'000, .percentile_00_5 = 2000, .percentile_99_5 = 150'000};
constexpr IntensityStatistics kUnitRange{
    .min = 0, .max = 1, .median = 0.5, .percentile_00_5 = 0.2, .percentile_99_5 = 0.9};
constexpr IntensityStatistics kByteRange{
    .min = 0, .max = 255, .median = 130, .percentile_00_5 = 20, .percentile_99_5 = 250};

struct Tissue {
  Index voxel_count;
  double min_value, max_value;
};

Scan make_scan_of_tissues(std::initializer_list<Tissue> tissues) {
  Random random{1};
  Buffer<float> values;
  for (const Tissue& tissue : tissues) {
    for (Index i = 0; i < tissue.voxel_count; ++i)
      values.push_back(static_cast<float>(random.uniform(tissue.min_value, tissue.max_value)));
  }
  return {.image = Image(1, {1, 1, std::ssize(values)}, values)};
}

// Makes a CT with air, fat, soft tissue and bone. Each value is HU * `scale` + `offset`.
Scan make_ct(double scale = 1, double offset = 0) {
  Scan scan =
      make_scan_of_tissues({{20'000, -1024, -980}, {5000, -120, -60}, {10'000, 0, 110}, {2000, 200, 1500}});
  for (float& value : scan.image.values) value = static_cast<float>(value * scale + offset);
  return scan;
}

Scan make_pet(double scale) {
  return make_scan_of_tissues(
      {{20'000, 0, 0.01 * scale}, {10'000, 0.3 * scale, 3 * scale}, {500, 5 * scale, 90 * scale}});
}

Scan match_units(Scan scan, const IntensityStatistics& training_statistics,
                 NormalizationScheme scheme = NormalizationScheme::ct, bool trust_intensities = false) {
  Plans plans(parse_json(R"({"dataset_name": "a", "plans_name": "b", "image_reader_writer": "SimpleITKIO",
                             "transpose_forward": [0, 1, 2], "configurations": {},
                             "foreground_intensity_properties_per_channel": {}})"),
              "plans");
  plans.intensities = {training_statistics};
  match_training_units(scan, plans, {.normalization_schemes = {scheme}}, std::array<std::string, 1>{"CT"},
                       trust_intensities);
  return scan;
}

TEST(Units, AcceptsWholeAndCroppedScans) {
  for (const IntensityStatistics& training_statistics : {kLiver, kHemorrhage}) {
    EXPECT_NO_THROW(match_units(make_ct(), training_statistics));
    for (const Tissue& tissue : {Tissue{999, 20, 140}, {999, -1024, -980}, {999, 150, 1900}, {999, 0, 0}})
      EXPECT_NO_THROW(match_units(make_scan_of_tissues({tissue}), training_statistics)) << tissue.min_value;
  }
  EXPECT_NO_THROW(match_units(make_ct(1, 1024), kOffsetCt));
  EXPECT_NO_THROW(match_units(make_scan_of_tissues({{999, 0, 44}}), kOffsetCt));
  EXPECT_NO_THROW(match_units(make_pet(1), kSuv));
  EXPECT_NO_THROW(match_units(make_pet(0.01), kSuv));
  EXPECT_NO_THROW(match_units(make_pet(3000), kBecquerel));
}

TEST(Units, RejectsScansInOtherUnits) {
  EXPECT_ERROR(match_units(make_ct(1.0 / 2524, 1024.0 / 2524), kLiver), "far smaller");
  EXPECT_ERROR(match_units(make_ct(1.0 / 500, 1), kHemorrhage), "far smaller");
  EXPECT_ERROR(match_units(make_ct(0.1, 102.5), kLiver), "0..255");
  EXPECT_ERROR(match_units(make_ct(0.1, 102.5), kOffsetCt), "0..255");
  EXPECT_ERROR(match_units(make_ct(25, 25'600), kLiver), "far larger");
  EXPECT_ERROR(match_units(make_ct(1, 1024), kLiver), "appears to be in HU + 1024");
  EXPECT_ERROR(match_units(make_ct(), kOffsetCt), "was trained on HU + 1024");
  EXPECT_ERROR(match_units(make_ct(), kUnitRange, NormalizationScheme::none), "far larger");
  EXPECT_ERROR(match_units(make_ct(), kByteRange), "far larger");
  EXPECT_ERROR(match_units(make_scan_of_tissues({{999, 0, 1}}), kByteRange, NormalizationScheme::rgb_to_01),
               "far smaller");
  EXPECT_ERROR(match_units(make_pet(3000), kSuv), "far larger");
  EXPECT_ERROR(match_units(make_pet(1), kBecquerel), "far smaller");
}

TEST(Units, ReportsBothRangesUnlessTrustedOrUnitInvariant) {
  const Scan scan{.image = Image(1, {1, 1, 3}, Buffer<float>{0, 0.5, 1})};
  EXPECT_ERROR(match_units(scan, kLiver),
               "spans 0 to 1, but the model's training foreground spanned -1000 to 3000");
  EXPECT_NO_THROW(match_units(scan, kLiver, NormalizationScheme::ct, /*trust_intensities=*/true));
  EXPECT_NO_THROW(match_units(scan, kLiver, NormalizationScheme::z_score));
}

TEST(Units, ConvertsPetOnlyForSuvModel) {
  Scan scan{.image = Image(1, {1, 2, 2}, 4096),
            .suv_conversions = {{.units = "BQML", .slice_axis = 1, .slice_factors = {0x1p-10, 0x1p-9}}}};
  EXPECT_THAT(match_units(scan, kSuv).image.values, ElementsAre(4, 4, 8, 8));
  EXPECT_EQ(match_units(scan, kBecquerel).image, scan.image);
  scan.suv_conversions = {{.units = "BQML", .error = "PatientWeight is missing"}};
  EXPECT_ERROR(match_units(scan, kSuv), "cannot be converted: PatientWeight is missing");
  EXPECT_EQ(match_units(scan, kSuv, NormalizationScheme::z_score).image, scan.image);
}

}  // namespace
}  // namespace nnunet
