// Tests of overlap metrics, surface distances and postprocessing.
#include "evaluate/extended_metrics.h"
#include "evaluate/postprocess.h"
#include "evaluate/surface.h"
#include "helpers/helpers.h"

namespace nnunet {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

void expect_near_metrics(const Json& actual, const Json& expected) {
  for (const auto& [key, value] : expected.items()) {
    if (value.is_object()) expect_near_metrics(get_json_member(actual, key), value);
    if (!value.is_number()) continue;
    EXPECT_NEAR(get_json_field<double>(actual, key), value.get<double>(), 1e-12 * value.get<double>()) << key;
  }
}

TEST(Evaluate, MatchesNnUNetSummaries) {
  SKIP_WITHOUT_TEST_DATA();
  const TemporaryDirectory directory;
  for (const std::string name :
       {"Dataset004_Hippocampus", "Dataset501_OpenKBP", "Dataset502_Axons", "Dataset503_ThickSlice"}) {
    const fs::path raw_directory = prepare_real_dataset(directory.get_workspace(), name);
    const fs::path prediction_directory = get_test_data_directory() / "reference" / name / "predicted" /
                                          (name == "Dataset502_Axons" ? "2d_small" : "3d_small");
    const auto description = DatasetDescription::read(raw_directory / "dataset.json");
    const Json actual = evaluate_predictions({}, Evaluation::from_label_scheme(
                                                     raw_directory / "labelsTr", prediction_directory,
                                                     description.get_reader(), description.labels))
                            .to_json();
    const Json expected = read_json(prediction_directory / "summary.json");
    expect_near_metrics(actual, expected);
    ASSERT_EQ(actual["metric_per_case"].size(), expected["metric_per_case"].size());
    for (std::size_t i = 0; i < actual["metric_per_case"].size(); ++i)
      expect_near_metrics(actual["metric_per_case"][i], expected["metric_per_case"][i]);
  }
}

class MaskDirectories : public testing::Test {
 protected:
  void add_case(const std::string& name, Buffer<Label> truth, Buffer<Label> prediction) const {
    const Shape shape{1, 1, std::ssize(truth)};
    const ImageGeometry geometry{{.shape = shape, .spacing = {10, 10, 10}}};
    write_mask(directory / "truth" / (name + ".nii"), Mask(1, shape, std::move(truth)), geometry);
    write_mask(directory / "found" / (name + ".nii"), Mask(1, shape, std::move(prediction)), geometry);
  }

  TemporaryDirectory directory;
  Evaluation evaluation = Evaluation::from_label_scheme(
      directory / "truth", directory / "found", {},
      parse_label_scheme(R"({"labels": {"background": 0, "=a\"": 1, "b": 2, "ignore": 3}})"));
};

TEST_F(MaskDirectories, ExcludesIgnoredVoxelsAndAbsentClasses) {
  add_case("x", {1, 1, 3, 0}, {1, 0, 1, 0});
  const EvaluationSummary summary = evaluate_predictions({}, evaluation);
  EXPECT_DOUBLE_EQ(summary.compute_mean_dice(), 2.0 / 3);
  EXPECT_EQ(summary.cases[0].overlaps[0].true_negative_count, 1);
  EXPECT_THAT(summary.list_absent_targets(), ElementsAre("b"));
}

TEST_F(MaskDirectories, RejectsMissingAndMisalignedPredictions) {
  add_case("x", {1, 0}, {1, 0});
  add_case("y", {1, 0}, {1, 0});
  write_mask(directory / "found/y.nii", Mask(1, {1, 1, 2}, 0), {{.shape = {1, 1, 2}}});
  EXPECT_ERROR(evaluate_predictions({}, evaluation), "from the target image");
  fs::remove(directory / "found/y.nii");
  evaluation.allow_missing = false;
  EXPECT_ERROR(evaluate_predictions({}, evaluation), "y has no prediction");
}

TEST_F(MaskDirectories, CsvCountsLesionsAndEscapesNames) {
  add_case("007", {1, 1, 0, 1, 0, 0}, {0, 1, 0, 0, 0, 1});
  evaluate_and_report({}, evaluation, {.should_write_extended_metrics = true});
  const std::string table(as_string_view(read_file(directory / "found/summary_cases.csv")));
  EXPECT_THAT(table, HasSubstr(R"("'007","'=a""",0.4,0.25,)"));
  EXPECT_THAT(table, HasSubstr(",3,2,2,1,1,1\r\n"));
  EXPECT_THAT(table, HasSubstr("\"b\",,,,,,0,0,0,0,0,0\r\n"));
  EXPECT_THAT(std::string(as_string_view(read_file(directory / "found/summary_statistics.csv"))),
              HasSubstr(",dice,1,0.4,0.4,0.4,0.4,0.4,0\r\n"));
}

TEST_F(MaskDirectories, SelectsOnlyPostprocessingThatImprovesDice) {
  // Class 1 has a false-positive component. Class 2 has two components in the ground truth.
  add_case("x", {1, 1, 0, 0, 0, 2, 2, 0, 2}, {1, 1, 0, 1, 0, 2, 2, 0, 2});
  EXPECT_EQ(determine_postprocessing({}, evaluation, true).compute_mean_dice(), 1);
  const Postprocessing steps =
      read_postprocessing(directory / "found/postprocessing.pkl", {.declared_values = {0, 1, 2}});
  EXPECT_ERROR(read_postprocessing(directory / "found/postprocessing.pkl", {.declared_values = {0, 2}}),
               "another dataset");
  ASSERT_EQ(steps.size(), 1);
  EXPECT_THAT(steps[0].target.labels, ElementsAre(1));
  EXPECT_EQ(read_mask_file(directory / "found/postprocessed/x.nii"),
            read_mask_file(directory / "truth/x.nii"));
}

TEST_F(MaskDirectories, RejectsRegionStepThatWorsensAnotherRegion) {
  // The second component of label 2 is truly label 1. Removing it improves the inner region only.
  add_case("x", {2, 2, 2, 0, 1, 1}, {2, 2, 2, 0, 2, 2});
  evaluation.targets = {{"outer", {1, 2}, true}, {"inner", {2}}};
  determine_postprocessing({}, evaluation, false);
  EXPECT_THAT(read_postprocessing(directory / "found/postprocessing.json", {.declared_values = {0, 1, 2}}),
              testing::IsEmpty());
}

TEST(Postprocess, KeepsEveryComponentThatTiesForLargest) {
  Mask mask(1, {1, 1, 7}, Buffer<Label>{1, 2, 0, 1, 0, 2, 2});
  postprocess_mask(mask, std::array{PostprocessingStep{{.labels = {1, 2}}}});
  EXPECT_THAT(mask.values, ElementsAre(1, 2, 0, 0, 0, 2, 2));
}

TEST(Surface, ComputesPatchAreasAndDistancesInMillimeters) {
  EXPECT_NEAR(8 * compute_patch_areas({1, 1, 1}, false)[1], std::sqrt(3), 1e-12);
  EXPECT_NEAR(compute_patch_areas({5, 2, 3}, false)[0b1111], 6, 1e-12);
  Mask truth(1, {6, 1, 1}, 0), prediction = truth;
  truth.values[0] = prediction.values[4] = 1;
  const SurfaceMetrics metrics = compare_surfaces(truth, prediction, {2, 1, 1}, false, 6);
  EXPECT_DOUBLE_EQ(metrics.hausdorff_95, 8);
  EXPECT_DOUBLE_EQ(metrics.mean_distance, 7);
  EXPECT_DOUBLE_EQ(metrics.surface_dice, 0.5);
}

}  // namespace
}  // namespace nnunet
