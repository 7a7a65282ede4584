// Tests of the extended metrics (--details), and of which files evaluation may replace.
#include "evaluate/extended_metrics.h"

#include "evaluate/surface.h"
#include "helpers/helpers.h"
#include "image/components.h"

namespace nnunet {
namespace {

using testing::HasSubstr;

Mask make_random_mask(const Shape& shape, double probability, Random& random) {
  Mask mask(1, shape);
  for (Label& label : mask.values) label = static_cast<Label>(random.bernoulli(probability));
  return mask;
}

struct Patch {
  Spacing position;
  double area;
};

std::vector<Patch> list_patches(const Mask& mask, const Spacing& spacing) {
  const auto areas = compute_patch_areas(spacing, false);
  const auto [depth, height, width] = mask.shape;
  std::vector<Patch> patches;
  for (Index i = 0; i < (depth + 1) * (height + 1) * (width + 1); ++i) {
    const Shape corner{i / (width + 1) / (height + 1), i / (width + 1) % (height + 1), i % (width + 1)};
    int pattern = 0;
    for (int bit = 0; bit < 8; ++bit) {
      const Index z = corner[0] - 1 + bit / 4, y = corner[1] - 1 + bit / 2 % 2, x = corner[2] - 1 + bit % 2;
      if (std::min({z, y, x}) >= 0 && z < depth && y < height && x < width)
        pattern |= mask.get_row(0, z, y)[x] << bit;
    }
    if (pattern == 0 || pattern == 255) continue;
    Patch& patch = patches.emplace_back(Patch{.area = areas[pattern]});
    for (int axis = 0; axis < 3; ++axis)
      patch.position[axis] = static_cast<double>(corner[axis]) * spacing[axis];
  }
  return patches;
}

// Returns the 95th percentile and the mean of the distances, by brute force over all pairs of patches.
std::pair<double, double> compute_brute_force_distances(const std::vector<Patch>& sources,
                                                        const std::vector<Patch>& targets) {
  std::map<double, double> area_by_distance;
  double total_area = 0, weighted_sum = 0, cumulative_area = 0;
  for (const auto& [position, area] : sources) {
    double distance = INFINITY;
    for (const Patch& target : targets) {
      distance =
          std::min(distance, std::hypot(position[0] - target.position[0], position[1] - target.position[1],
                                        position[2] - target.position[2]));
    }
    area_by_distance[distance] += area;
    total_area += area;
    weighted_sum += area * distance;
  }
  const auto percentile = std::ranges::find_if(area_by_distance, [&](const auto& entry) {
    return (cumulative_area += entry.second) >= 0.95 * total_area;
  });
  return {percentile->first, weighted_sum / total_area};
}

TEST(ExtendedMetrics, MatchBruteForceOnSparseAndNoisyMasks) {
  const Spacing spacing{2.5, 0.7, 1.1};
  Random random{5};
  for (const double probability : {0.006, 0.02, 0.1, 0.5}) {
    SCOPED_TRACE(probability);
    const Mask truth = make_random_mask({8, 9, 11}, probability, random),
               prediction = make_random_mask({8, 9, 11}, probability, random);
    const auto true_patches = list_patches(truth, spacing),
               predicted_patches = list_patches(prediction, spacing);
    ASSERT_FALSE(true_patches.empty() || predicted_patches.empty());
    const auto truth_to_prediction = compute_brute_force_distances(true_patches, predicted_patches),
               prediction_to_truth = compute_brute_force_distances(predicted_patches, true_patches);
    const SurfaceMetrics metrics = compare_surfaces(truth, prediction, spacing, false, 1);
    EXPECT_NEAR(metrics.hausdorff_95, std::max(truth_to_prediction.first, prediction_to_truth.first), 1e-5);
    EXPECT_NEAR(metrics.mean_distance, (truth_to_prediction.second + prediction_to_truth.second) / 2, 1e-5);
    MaskOverlay overlay = OverlayBuilder(truth, prediction).build_overlay({.labels = {1}}, std::nullopt);
    EXPECT_EQ(count_components(overlay, MaskOverlay::kTruth).total_count,
              find_connected_components(truth, std::array{1}).voxel_counts.size());
    EXPECT_EQ(count_components(overlay, MaskOverlay::kPrediction).total_count,
              find_connected_components(prediction, std::array{1}).voxel_counts.size());
  }
}

TEST(MaskOverlay, DropsEmptyPlanesBetweenDistantVoxels) {
  Mask truth(1, {60, 60, 60}, 0), prediction = truth;
  truth.get_row(0, 30, 30)[30] = prediction.values.front() = prediction.values.back() = 1;
  EXPECT_EQ(OverlayBuilder(truth, prediction).build_overlay({.labels = {1}}, std::nullopt).bits.shape,
            Shape({5, 5, 5}));
}

class EvaluationOutputs : public testing::Test {
 protected:
  // An image of 2 x 3 x 6 mm, whose diagonal is 7 mm.
  void add_case(const std::string& name, Label true_label, Label predicted_label) const {
    for (const auto& [mask_directory, label] : {std::pair{evaluation.truth_directory, true_label},
                                                {evaluation.prediction_directory, predicted_label}})
      write_mask(mask_directory / (name + ".nii"), Mask(1, {2, 3, 3}, label),
                 {{.shape = {2, 3, 3}, .spacing = {1, 1, 2}}});
  }

  TemporaryDirectory directory;
  Evaluation evaluation{directory / "truth", directory / "predictions", {}, {{"organ", {1}}}};
};

TEST_F(EvaluationOutputs, UsesImageDiagonalAsDistanceWhenOneMaskIsEmpty) {
  add_case("exact", 1, 1);
  add_case("missed", 1, 0);
  add_case("false", 0, 1);
  add_case("absent", 0, 0);
  evaluate_and_report({}, evaluation, {.should_write_extended_metrics = true});
  const std::string statistics(
      as_string_view(read_file(evaluation.prediction_directory / "summary_statistics.csv")));
  EXPECT_THAT(statistics, HasSubstr(",hd95_mm,3,4.666667,7,0,7,"));
  EXPECT_THAT(statistics, HasSubstr(",mean_surface_distance_mm,3,4.666667,7,0,7,"));
}

TEST_F(EvaluationOutputs, ReplacesOnlyRecordedOutputs) {
  add_case("a", 1, 1);
  const fs::path summary_file = directory / "scores.json", table_file = directory / "scores_cases.csv";
  write_file(table_file, "valuable");
  EXPECT_ERROR(evaluate_and_report({}, evaluation, {summary_file, true}), "`overwrite`");
  EXPECT_FALSE(fs::exists(summary_file));
  evaluate_and_report({}, evaluation, {summary_file});
  EXPECT_EQ(as_string_view(read_file(table_file)), "valuable");
  evaluate_and_report(
      {}, evaluation,
      {.summary_file = summary_file, .should_write_extended_metrics = true, .overwrite = true});
  add_case("a", 1, 0);
  evaluate_and_report({}, evaluation, {summary_file});
  EXPECT_EQ(read_json(summary_file)["foreground_mean"]["Dice"], 0);
  EXPECT_FALSE(fs::exists(table_file));  // the table was stale after the masks changed
  EXPECT_ERROR(evaluate_and_report(
                   {}, evaluation,
                   {.summary_file = summary_file, .overwrite = true, .protected_inputs = {summary_file}}),
               "is an input");
  EXPECT_ERROR(evaluate_and_report({}, evaluation,
                                   {.summary_file = evaluation.truth_directory / "a.nii", .overwrite = true}),
               "expected .json");
}

}  // namespace
}  // namespace nnunet
