#include "preprocess/preprocess.h"

#include "dataset/fingerprint.h"
#include "helpers/helpers.h"
#include "preprocess/normalize.h"
#include "preprocess/store.h"

namespace nnunet {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class RealDataset : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_TEST_DATA();
    prepare_real_dataset(workspace, GetParam());
  }

  TemporaryDirectory directory;
  Workspace workspace = directory.get_workspace();
  fs::path actual_directory = workspace.preprocessed_directory / GetParam(),
           expected_directory = get_test_data_directory() / "reference" / GetParam() / "preprocessed";
};

TEST_P(RealDataset, FingerprintMatchesNnUNet) {
  extract_fingerprint({}, workspace, GetParam(), {});
  const Fingerprint actual = Fingerprint::read(actual_directory / kFingerprintFile),
                    expected = Fingerprint::read(expected_directory / kFingerprintFile);
  EXPECT_EQ(actual.spacings, expected.spacings);
  EXPECT_EQ(actual.shapes_after_crop, expected.shapes_after_crop);
  EXPECT_DOUBLE_EQ(actual.median_relative_size_after_cropping, expected.median_relative_size_after_cropping);
  for (std::size_t c = 0; c < expected.intensities.size(); ++c) {
    // nnU-Net estimates these statistics from a random sample, so they match only approximately.
    for (const auto statistic :
         {&IntensityStatistics::mean, &IntensityStatistics::standard_deviation, &IntensityStatistics::median,
          &IntensityStatistics::percentile_00_5, &IntensityStatistics::percentile_99_5}) {
      EXPECT_NEAR(actual.intensities[c].*statistic, expected.intensities[c].*statistic,
                  0.02 * expected.intensities[c].standard_deviation);
    }
  }
}

void expect_same_case(const CaseStore& actual, const CaseStore& expected, const std::string& name,
                      const AxisOrder& transpose, bool has_label_junctions) {
  const double difference =
      compute_max_difference(actual.read_image(name).values, expected.read_image(name).values);
  const Mask mask = actual.read_mask(name), expected_mask = expected.read_mask(name);
  ASSERT_EQ(mask.shape, expected_mask.shape);
  // Where three labels meet and none has half the weight, nnU-Net 2.8.1 writes background, and 2.9 the
  // argmax. NnUNet29.PlansAndPreprocessesIdentically compares those voxels.
  Index mismatch_count = 0, junction_count = 0;
  for (Index i = 0; i < mask.get_voxel_count(); ++i) {
    if (mask.values[i] != expected_mask.values[i])
      ++(has_label_junctions && expected_mask.values[i] == 0 ? junction_count : mismatch_count);
  }
  fmt::println("{}: images within {:.1e}, {} of {} labels differ", name, difference, mismatch_count,
               mask.get_voxel_count());
  EXPECT_LT(difference, 1e-3);
  EXPECT_LE(mismatch_count * 10000, mask.get_voxel_count());

  const CaseGeometry geometry = read_case_geometry(actual.get_properties_file(name), transpose),
                     expected_geometry = read_case_geometry(expected.get_properties_file(name), transpose);
  EXPECT_EQ(geometry.crop_box, expected_geometry.crop_box);
  EXPECT_LT(
      compute_grid_distance(geometry.image_geometry.stored_grid, expected_geometry.image_geometry.stored_grid)
          .max_voxels,
      1e-3);
  const auto locations = read_class_locations(actual.get_properties_file(name)),
             expected_locations = read_class_locations(expected.get_properties_file(name));
  ASSERT_EQ(locations.size(), expected_locations.size());
  for (std::size_t t = 0; t < locations.size(); ++t) {
    EXPECT_EQ(locations[t].target.get_key(), expected_locations[t].target.get_key());
    EXPECT_NEAR(locations[t].voxels.size(), expected_locations[t].voxels.size(),
                mismatch_count + junction_count);
    for (const auto& [z, y, x] : locations[t].voxels)
      ASSERT_TRUE(locations[t].target.contains(mask.get_row(0, z, y)[x]));
  }
}

TEST_P(RealDataset, PreprocessedCasesMatchNnUNet) {
  // nnU-Net 2.8.1 gives a voxel midway between two labels the higher one.
  Json plans = read_json(expected_directory / "nnUNetPlans.json");
  for (Json& configuration : plans["configurations"]) {
    if (configuration.contains("resampling_fn_seg_kwargs"))
      configuration["resampling_fn_seg_kwargs"]["seg_tiebreak"] = "highest";
  }
  write_json(actual_directory / "nnUNetPlans.json", plans);
  preprocess_dataset({}, workspace, GetParam(), {});
  int compared_count = 0;
  for (const char* identifier : {"nnUNetPlans_2d", "nnUNetPlans_3d_fullres"}) {
    if (!fs::exists(expected_directory / identifier)) continue;
    const CaseStore expected(expected_directory / identifier);
    for (const std::string& name : expected.list_case_names()) {
      expect_same_case(CaseStore(actual_directory / identifier), expected, name,
                       Plans::read(actual_directory / "nnUNetPlans.json").transpose,
                       std::string_view(GetParam()).ends_with("ThickSlice"));
      ++compared_count;
    }
  }
  EXPECT_GT(compared_count, 0);
}

INSTANTIATE_TEST_SUITE_P(Reference, RealDataset,
                         testing::Values("Dataset004_Hippocampus", "Dataset501_OpenKBP", "Dataset502_Axons",
                                         "Dataset503_ThickSlice"));

TEST(Normalize, ComputesExpectedValuesForEachScheme) {
  const auto normalize_values = [](NormalizationScheme scheme, std::span<const Label> mask = {}) {
    std::vector<float> values{0, 51, 255};
    normalize_channel(values, scheme,
                      {.mean = 50, .standard_deviation = 10, .percentile_00_5 = 40, .percentile_99_5 = 60},
                      mask);
    return values;
  };
  EXPECT_THAT(normalize_values(NormalizationScheme::ct), ElementsAre(-1, 0.1F, 1));
  EXPECT_THAT(normalize_values(NormalizationScheme::none), ElementsAre(0, 51, 255));
  EXPECT_THAT(normalize_values(NormalizationScheme::rgb_to_01), ElementsAre(0, 0.2F, 1));
  EXPECT_THAT(normalize_values(NormalizationScheme::rescale_to_01), ElementsAre(0, 0.2F, 1));
  EXPECT_THAT(normalize_values(NormalizationScheme::z_score, std::array<Label, 3>{kOutsideLabel, 0, 1}),
              ElementsAre(0, -1, 1));
}

TEST(Preprocess, ReprocessesOnlyStaleCases) {
  const TemporaryDirectory directory;
  const Workspace workspace = directory.get_workspace();
  prepare_phantoms(workspace, {.case_count = 6, .test_case_count = 0});
  const fs::path preprocessed_directory = workspace.preprocessed_directory / kPhantomDatasetName,
                 raw_directory = workspace.raw_directory / kPhantomDatasetName;
  const auto run_preprocessing = [&] {
    const LoggingContext context;
    preprocess_dataset(context, workspace, kPhantomDatasetName, {});
    return context.log_text;
  };
  EXPECT_THAT(run_preprocessing(), HasSubstr("Preprocessed 0 cases"));

  const CaseStore store(preprocessed_directory / "nnUNetPlans_3d_fullres");
  const Bytes labels = read_file(raw_directory / "labelsTr/phantom_002.nii.gz");
  write_file(raw_directory / "labelsTr/phantom_002.nii.gz", "broken");
  EXPECT_ERROR(run_preprocessing(), "phantom_002");
  EXPECT_ERROR(store.list_case_names(), "unfinished");
  write_file(raw_directory / "labelsTr/phantom_002.nii.gz", as_string_view(labels));
  fs::remove(preprocessed_directory / "nnUNetPlans_2d/phantom_004_seg.b2nd");
  EXPECT_THAT(run_preprocessing(),
              HasSubstr("Preprocessed 1 cases"));  // the restored file has its old content

  Json plans = read_json(preprocessed_directory / "nnUNetPlans.json");
  plans["configurations"]["3d_fullres"]["spacing"] = {3, 3, 3};
  write_json(preprocessed_directory / "nnUNetPlans.json", plans);
  EXPECT_THAT(run_preprocessing(), HasSubstr("Preprocessed 6 cases"));
  EXPECT_LT(store.read_shape("phantom_000")[2], 16);
}

TEST(Preprocess, RejectsConfigurationThatWouldOverwriteParentCases) {
  const TemporaryDirectory directory;
  prepare_phantoms(directory.get_workspace(), {.case_count = 5, .test_case_count = 0});
  write_file(directory / "own.yaml",
             "configurations: {coarse: {inherits_from: 3d_fullres, spacing: [3, 3, 3]}}");
  EXPECT_ERROR(preprocess_dataset({}, directory.get_workspace(), kPhantomDatasetName,
                                  {(directory / "own.yaml").string(), {"coarse"}}),
               "data_identifier");
}

TEST(ClassLocations, SamplesUniformlyAndAddsAnnotatedVoxelEntry) {
  Mask mask(1, {200, 100, 100}, 1);
  std::fill(mask.get_row(0, 150, 0), mask.get_row(0, 200, 0), 2);
  const auto locations = sample_class_locations(
      mask, parse_label_scheme(R"({"labels": {"background": 0, "a": 1, "ignore": 2}})"));
  ASSERT_EQ(locations.size(), 2);
  EXPECT_EQ(locations[0].voxels.size(), 15000);
  EXPECT_EQ(std::ranges::count_if(locations[0].voxels, [](const auto& voxel) { return voxel[0] < 75; }),
            7500);
  EXPECT_EQ(locations[1].target.get_key(), "(-1, 0, 1)");
  EXPECT_EQ(locations[1].voxels.back()[0], 149);
}

TEST(PreviousStageMask, RejectsMaskOfAnotherShapeWhenCropping) {
  const TemporaryDirectory directory;
  write_previous_stage_mask(directory.get_path(), "case", Mask(1, {4, 6, 8}, 1));
  const Box box{{0, 0, 0}, {2, 2, 2}};
  EXPECT_EQ(read_previous_stage_mask(directory.get_path(), "case", {4, 6, 8}, box), Mask(1, {2, 2, 2}, 1));
  EXPECT_ERROR(read_previous_stage_mask(directory.get_path(), "case", {4, 5, 8}, box),
               "has shape [4, 6, 8]; expected [4, 5, 8]");
}

}  // namespace
}  // namespace nnunet
