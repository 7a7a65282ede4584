#include "evaluate/extended_metrics.h"

#include <fmt/ranges.h>

#include <ranges>

#include "base/statistics.h"
#include "dataset/cases.h"
#include "evaluate/surface.h"
#include "formats/csv.h"
#include "image/extensions.h"
#include "outputs/output_directory.h"

namespace nnunet {
namespace {

constexpr std::array kColumns{"dice",
                              "iou",
                              "hd95_mm",
                              "mean_surface_distance_mm",
                              "surface_dice",
                              "true_volume_ml",
                              "predicted_volume_ml",
                              "true_lesions",
                              "detected_lesions",
                              "missed_lesions",
                              "false_lesions"};
using MetricRow = std::array<double, kColumns.size()>;

OverlapCounts count_overlay_overlap(const MaskOverlay& overlay) {
  OverlapCounts overlap;
  for (const std::uint8_t bits : overlay.bits.values) {
    overlap.true_positive_count +=
        static_cast<Index>(bits == (MaskOverlay::kTruth | MaskOverlay::kPrediction));
    overlap.false_positive_count += static_cast<Index>(bits == MaskOverlay::kPrediction);
    overlap.false_negative_count += static_cast<Index>(bits == MaskOverlay::kTruth);
  }
  return overlap;
}

// The length of the image diagonal, which is an upper bound on any surface distance.
double compute_diagonal_mm(const Grid& grid) {
  const auto get_extent = [&](int axis) {
    return static_cast<double>(grid.shape[axis]) * grid.spacing[axis];
  };
  return std::hypot(grid.dimension_count == 2 ? 0 : get_extent(0), get_extent(1), get_extent(2));
}

MetricRow compute_target_metrics(MaskOverlay overlay, const Grid& grid, double tolerance) {
  const OverlapCounts overlap = count_overlay_overlap(overlay);
  const bool has_truth = overlap.true_positive_count + overlap.false_negative_count > 0,
             has_prediction = overlap.true_positive_count + overlap.false_positive_count > 0;
  SurfaceMetrics surface_metrics{compute_diagonal_mm(grid), compute_diagonal_mm(grid), 0};
  if (has_truth == has_prediction)
    surface_metrics = compare_surfaces(overlay, grid.spacing, grid.dimension_count == 2, tolerance);
  const double voxel_volume_ml =
      grid.dimension_count == 2 ? NAN : grid.spacing[0] * grid.spacing[1] * grid.spacing[2] / 1000;
  const ComponentCounts true_components = count_components(overlay, MaskOverlay::kTruth),
                        predicted_components = count_components(overlay, MaskOverlay::kPrediction);
  return {overlap.compute_dice(),
          overlap.compute_iou(),
          surface_metrics.hausdorff_95,
          surface_metrics.mean_distance,
          surface_metrics.surface_dice,
          voxel_volume_ml * static_cast<double>(overlap.true_positive_count + overlap.false_negative_count),
          voxel_volume_ml * static_cast<double>(overlap.true_positive_count + overlap.false_positive_count),
          static_cast<double>(true_components.total_count),
          static_cast<double>(true_components.overlapping_count),
          static_cast<double>(true_components.total_count - true_components.overlapping_count),
          static_cast<double>(predicted_components.total_count - predicted_components.overlapping_count)};
}

std::vector<MetricRow> compute_case_metrics(const MaskPair& pair, const Evaluation& evaluation,
                                            double tolerance) {
  const OverlayBuilder builder(pair.truth, pair.prediction);
  std::vector<MetricRow> rows;
  rows.reserve(evaluation.targets.size());
  for (const Target& target : evaluation.targets)
    rows.push_back(compute_target_metrics(builder.build_overlay(target, evaluation.ignore_label),
                                          pair.geometry.get_grid(), tolerance));
  return rows;
}

std::string format_statistics_row(std::vector<double> values) {
  std::erase_if(values, [](double value) { return std::isnan(value); });
  const double mean = compute_nan_mean(values);
  std::vector<double> squared_deviations(values.size());
  std::ranges::transform(values, squared_deviations.begin(),
                         [&](double value) { return (value - mean) * (value - mean); });
  return format_number_cells(std::array{static_cast<double>(values.size()), mean, compute_median(values),
                                        compute_percentile(values, 0), compute_percentile(values, 100),
                                        compute_percentile(values, 90),
                                        std::sqrt(compute_nan_mean(squared_deviations))});
}

using RowsByCase = std::map<std::string, std::vector<MetricRow>>;

// Returns the file names of the per-case table and of the statistics table.
std::array<std::string, 2> get_table_names(const fs::path& summary_file) {
  return {summary_file.stem().string() + "_cases.csv", summary_file.stem().string() + "_statistics.csv"};
}

void write_tables(const fs::path& summary_file, const Evaluation& evaluation,
                  const RowsByCase& rows_by_case) {
  // The byte order mark, which Excel needs to detect UTF-8.
  constexpr std::string_view kUtf8Bom = "\xef\xbb\xbf";
  std::string case_table = fmt::format("{}case,class,{}\r\n", kUtf8Bom, fmt::join(kColumns, ","));
  std::string statistics_table =
      fmt::format("{}class,metric,cases,mean,median,min,max,percentile_90,std\r\n", kUtf8Bom);
  for (const auto& [name, rows] : rows_by_case) {
    for (std::size_t t = 0; t < rows.size(); ++t)
      case_table += format_text_cell(name) + "," + format_text_cell(evaluation.targets[t].name) +
                    format_number_cells(rows[t]);
  }
  for (std::size_t t = 0; t < evaluation.targets.size(); ++t) {
    for (std::size_t column = 0; column < kColumns.size(); ++column) {
      std::vector<double> values(rows_by_case.size());
      std::ranges::transform(rows_by_case, values.begin(),
                             [&](const auto& entry) { return entry.second[t][column]; });
      statistics_table += format_text_cell(evaluation.targets[t].name) + "," + kColumns[column] +
                          format_statistics_row(std::move(values));
    }
  }
  const auto [table_name, statistics_name] = get_table_names(summary_file);
  write_file(summary_file.parent_path() / table_name, case_table);
  write_file(summary_file.parent_path() / statistics_name, statistics_table);
}

std::vector<fs::path> list_inputs(const Evaluation& evaluation, std::vector<fs::path> inputs) {
  for (const fs::path& directory : {evaluation.truth_directory, evaluation.prediction_directory}) {
    for (const auto& [name, file] : find_masks(directory)) {
      inputs.append_range(list_image_files(file));
      if (get_image_extension(file.native()).starts_with(".tif"))
        inputs.push_back(directory / (name + ".json"));  // the sidecar with the TIFF's spacing
    }
  }
  return inputs;
}

void log_unpredicted_cases(const Context& context, const Evaluation& evaluation) {
  auto unpredicted_masks = find_masks(evaluation.truth_directory);
  for (const auto& [name, file] : find_masks(evaluation.prediction_directory)) unpredicted_masks.erase(name);
  if (unpredicted_masks.empty()) return;
  constexpr Index kMaxListedCount = 20;
  context.log("{} true masks have no prediction and are not scored: {}{}", unpredicted_masks.size(),
              fmt::join(unpredicted_masks | std::views::keys | std::views::take(kMaxListedCount), ", "),
              std::ssize(unpredicted_masks) > kMaxListedCount ? ", ..." : "");
}

}  // namespace

void evaluate_and_report(const Context& context, const Evaluation& evaluation, const ReportOptions& options) {
  require(options.tolerance >= 0, "`tolerance` is {}; expected at least 0", options.tolerance);
  const fs::path summary_file =
      options.summary_file.empty() ? evaluation.prediction_directory / "summary.json" : options.summary_file;
  check_file_extension(summary_file, ".json");
  OutputFile output(summary_file,
                    {"evaluate", options.overwrite, list_inputs(evaluation, options.protected_inputs)});
  if (options.should_write_extended_metrics) output.check_writable(get_table_names(summary_file));

  RowsByCase rows_by_case;
  std::mutex mutex;
  const EvaluationSummary summary = evaluate_predictions(context, evaluation, [&](const MaskPair& pair) {
    if (!options.should_write_extended_metrics) return;
    std::vector<MetricRow> rows = compute_case_metrics(pair, evaluation, options.tolerance);
    const std::scoped_lock lock(mutex);
    rows_by_case[pair.name] = std::move(rows);
  });
  output.write([&](const fs::path& staged_file) {
    write_json(staged_file, summary.to_json());
    if (options.should_write_extended_metrics) write_tables(staged_file, evaluation, rows_by_case);
  });
  log_unpredicted_cases(context, evaluation);
  log_evaluation_summary(context, summary);
}

}  // namespace nnunet
