#include "report/page.h"

#include <absl/strings/escaping.h>
#include <fmt/ranges.h>

#include "base/statistics.h"
#include "dataset/cases.h"
#include "dataset/fingerprint.h"
#include "planning/plans.h"
#include "report/chart.h"
#include "report/overlay.h"
#include "report/table.h"

namespace nnunet {
namespace {

constexpr std::string_view kHtmlHead = R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>body{font:15px/1.5 sans-serif;max-width:1000px;margin:2em auto;padding:0 1em;color:#222;background:#fff}
table{border-collapse:collapse;margin:1em 0}td,th{border-bottom:1px solid #ddd;padding:.2em .8em;text-align:left}
svg,img{max-width:100%;height:auto}figure{margin:1em 0}</style>
)";
constexpr std::size_t kMaxWorstCaseFigures = 3;

std::string format_element(std::string_view tag, std::string_view text) {
  return fmt::format("<{0}>{1}</{0}>\n", tag, escape_html(text));
}

std::string format_statistic(double value) {
  return std::isnan(value) ? "absent" : fmt::format("{:.4g}", value);
}

std::string render_fingerprint_section(const Fingerprint& fingerprint, const DatasetDescription& dataset) {
  Curve spacing_curve{"a case"}, size_curve{"a case"};
  for (std::size_t i = 0; i < fingerprint.spacings.size(); ++i) {
    const bool is_2d = fingerprint.shapes_after_crop[i][0] == 1;
    spacing_curve.x_values.push_back(fingerprint.spacings[i][2]);
    spacing_curve.values.push_back(fingerprint.spacings[i][is_2d ? 1 : 0]);
    size_curve.x_values.push_back(static_cast<double>(fingerprint.shapes_after_crop[i][2]));
    size_curve.values.push_back(static_cast<double>(fingerprint.shapes_after_crop[i][is_2d ? 1 : 0]));
  }
  const std::string axis_name = fingerprint.shapes_after_crop[0][0] == 1 ? "y" : "z";
  Table table{{"Channel", "Lowest", "0.5%", "Median", "Mean", "99.5%", "Highest", "Deviation"}};
  for (std::size_t c = 0; c < std::min(fingerprint.intensities.size(), dataset.channel_names.size()); ++c) {
    const IntensityStatistics& statistics = fingerprint.intensities[c];
    table.rows.push_back({dataset.channel_names[c], format_statistic(statistics.min),
                          format_statistic(statistics.percentile_00_5), format_statistic(statistics.median),
                          format_statistic(statistics.mean), format_statistic(statistics.percentile_99_5),
                          format_statistic(statistics.max), format_statistic(statistics.standard_deviation)});
  }
  return format_element("h2", "Fingerprint") +
         format_element(
             "p", fmt::format(
                      "{} cases. Cropping to what was scanned keeps {:.0f}% of the median one. Labels: {}.",
                      fingerprint.spacings.size(), 100 * fingerprint.median_relative_size_after_cropping,
                      fmt::join(dataset.labels.names, ", "))) +
         Chart{"Spacing along " + axis_name, "spacing along x", {spacing_curve}, false}.to_svg() +
         Chart{"Voxels along " + axis_name + ", after cropping", "voxels along x", {size_curve}, false}
             .to_svg() +
         format_element("h3", "Foreground intensities") + table.to_html();
}

std::string explain_spacing(const Configuration& configuration, const Plans& plans,
                            const std::optional<Fingerprint>& fingerprint) {
  if (configuration.name == "3d_lowres")
    return "Coarsened until a patch covers about a quarter of the median case.";
  if (!fingerprint) return "As in the plans.";
  std::vector<int> tenth_percentile_axes, unexplained_axes;
  for (int axis = 3 - configuration.get_dimension_count(); axis < 3; ++axis) {
    std::vector<double> spacings;
    spacings.reserve(fingerprint->spacings.size());
    for (const Spacing& spacing : fingerprint->spacings)
      spacings.push_back(plans.transpose.permute_values(spacing)[axis]);
    const auto matches_percentile = [&](double percent) {
      return std::abs(compute_percentile(spacings, percent) / configuration.spacing[axis] - 1) < 1e-3;
    };
    if (!matches_percentile(50))
      (matches_percentile(10) ? tenth_percentile_axes : unexplained_axes).push_back(axis);
  }
  return !unexplained_axes.empty()
             ? "It is not the median of the cases: it was set by hand, or held near that of the other axes."
         : tenth_percentile_axes.empty()
             ? "The median of the cases."
             : "The median of the cases, but the 10th percentile along the coarse axis, which "
               "keeps detail between thick slices.";
}

std::string render_configuration_section(const Configuration& configuration, const Plans& plans,
                                         const std::optional<Fingerprint>& fingerprint) {
  const int dimension_count = configuration.get_dimension_count();
  const auto format_axes = [&](const auto& values) {
    return fmt::format(
        "{:.4g}",
        fmt::join(get_last_axes(std::array<double, 3>{1.0 * values[0], 1.0 * values[1], 1.0 * values[2]},
                                dimension_count),
                  " x "));
  };
  double covered_fraction = 1;
  for (int axis = 3 - dimension_count; axis < 3; ++axis)
    covered_fraction *=
        std::min(1.0, static_cast<double>(configuration.patch_size[axis]) / configuration.median_shape[axis]);
  const Shape divisor = get_shape_divisor(configuration.architecture), &patch_size = configuration.patch_size;
  Table table{
      {"Choice", "Value", "Why"},
      {{"Spacing", format_axes(configuration.spacing), explain_spacing(configuration, plans, fingerprint)},
       {"Patch", format_axes(patch_size),
        fmt::format("As much of the median case, {}, as the memory target allows: {:.0f}%.",
                    format_axes(configuration.median_shape), 100 * covered_fraction)},
       {"Batch", std::to_string(configuration.batch_size),
        "What memory is left, but at least 2 patches and at most 5% of the dataset."},
       {"Stages", std::to_string(configuration.architecture.stages.size()),
        fmt::format("Axes are halved while they stay at least 4 voxels long, which leaves {}.",
                    format_axes(Shape{patch_size[0] / divisor[0], patch_size[1] / divisor[1],
                                      patch_size[2] / divisor[2]}))}}};
  for (std::size_t c = 0; c < configuration.normalization_schemes.size(); ++c) {
    table.rows.push_back(
        {fmt::format("Channel {}", c), get_normalization_name(configuration.normalization_schemes[c]),
         configuration.use_mask_for_norm[c]
             ? "From its name. Only within the scanned region, since cropping removes over a quarter."
             : "From its name."});
  }
  return format_element("h3", configuration.name) + table.to_html();
}

struct CaseResult {
  std::string name;
  fs::path prediction_file;
  double dice;
};

// Renders a <figure> of the ground truth beside the prediction, for the slice with the most errors.
std::string render_case_figure(const Context& context, const PageContents& contents, const Plans& plans,
                               const DatasetDescription& dataset, const CaseFiles& files,
                               const CaseResult& result) {
  const Scan scan = read_scan(context, plans.reader, files.image_files, dataset.get_channel_count());
  const Mask ground_truth = read_labels(
                 plans.reader,
                 contents.preprocessed_directory / "gt_segmentations" / result.prediction_file.filename(),
                 scan.geometry, dataset.labels),
             prediction = read_labels(plans.reader, result.prediction_file, scan.geometry, dataset.labels);
  Mask error_mask(1, ground_truth.shape);
  std::ranges::transform(
      ground_truth.values, prediction.values, error_mask.values.begin(),
      [&](Label a, Label b) { return static_cast<Label>(a != b && a != dataset.labels.ignore_label); });
  const Index z = find_max_foreground_slice(error_mask),
              slice_voxel_count = ground_truth.shape[1] * ground_truth.shape[2];
  const Canvas canvas = render_overlay(std::span(scan.image.get_row(0, z, 0), slice_voxel_count),
                                       std::array{std::span(ground_truth.get_row(0, z, 0), slice_voxel_count),
                                                  std::span(prediction.get_row(0, z, 0), slice_voxel_count)},
                                       ground_truth.shape[1], 0.5, ceil_div(256, ground_truth.shape[1]));
  const std::string caption = fmt::format("{}, Dice {}, slice {}: the truth, and the prediction", result.name,
                                          format_statistic(result.dice), z);
  return fmt::format(R"(<figure><img alt="{}" src="data:image/png;base64,{}">{}</figure>)",
                     escape_html(caption), absl::Base64Escape(canvas.encode_png()),
                     format_element("figcaption", caption));
}

std::string render_fold_section(const fs::path& fold_directory, const Panels& panels,
                                const LabelScheme& labels, std::vector<CaseResult>& results) {
  std::string html = format_element("h2", fold_directory.filename().string());
  for (const auto& curves : panels) html += Chart{"", "epoch", curves}.to_svg();
  const fs::path summary_file = fold_directory / "validation/summary.json";
  if (!fs::exists(summary_file)) return html + format_element("p", "It has not been validated.");
  const Json summary = read_json(summary_file);
  with_error_context(summary_file.string(), [&] {
    Table table{{"Class", "Dice", "IoU", "Voxels in the truth", "Predicted"}};
    for (const Target& target : labels.get_declared_targets()) {
      const Json& mean_metrics = get_json_member(get_json_member(summary, "mean"), target.get_key());
      auto& row = table.rows.emplace_back(1, target.name);
      for (const char* key : {"Dice", "IoU", "n_ref", "n_pred"})
        row.push_back(format_statistic(get_json_field<double>(mean_metrics, key, NAN)));
    }
    html += format_element("h3", "Means over the validation cases") + table.to_html();
    for (const Json& case_entry : get_json_member(summary, "metric_per_case")) {
      const std::string name =
          fs::path(get_json_field<std::string>(case_entry, "prediction_file")).filename().string();
      std::vector<double> dice;
      for (const Json& metrics : get_json_member(case_entry, "metrics"))
        dice.push_back(get_json_field<double>(metrics, "Dice", NAN));
      if (!std::isnan(compute_nan_mean(dice)))
        results.push_back({strip_image_extension(name),
                           fold_directory / "validation" / validate_path_component(name),
                           compute_nan_mean(dice)});
    }
  });
  return html;
}

std::string render_worst_cases_section(const Context& context, const PageContents& contents,
                                       const Plans& plans, const DatasetDescription& dataset,
                                       std::vector<CaseResult> results) {
  std::ranges::sort(results, {}, &CaseResult::dice);
  Table table{{"Case", "Mean Dice"}};
  for (const CaseResult& result : std::span(results).first(std::min<std::size_t>(10, results.size())))
    table.rows.push_back({result.name, format_statistic(result.dice)});
  std::string html = format_element("h2", "The worst cases") + table.to_html();
  try {
    const std::vector<CaseFiles> cases = find_training_cases(
        contents.raw_directory, DatasetDescription::read(contents.raw_directory / "dataset.json"));
    for (const CaseResult& result :
         std::span(results).first(std::min(kMaxWorstCaseFigures, results.size()))) {
      const auto files = std::ranges::find(cases, result.name, &CaseFiles::name);
      if (files != cases.end()) html += render_case_figure(context, contents, plans, dataset, *files, result);
    }
  } catch (const Error& error) {
    context.log("The report lacks pictures, which need the raw and preprocessed data: {}", error.what());
  }
  return html;
}

}  // namespace

std::string render_page(const Context& context, const PageContents& contents) {
  const auto dataset = DatasetDescription::read(contents.metadata_directory / "dataset.json");
  const Plans plans = Plans::read(contents.plans_file);
  std::optional<Fingerprint> fingerprint;
  if (fs::exists(contents.metadata_directory / kFingerprintFile))
    fingerprint = Fingerprint::read(contents.metadata_directory / kFingerprintFile);
  std::string html =
      std::string(kHtmlHead) + format_element("title", contents.title) + format_element("h1", contents.title);
  if (fingerprint) html += render_fingerprint_section(*fingerprint, dataset);
  html +=
      format_element("h2", "Plans") +
      format_element(
          "p", "The reasons are the planner's rules, and do not hold for values that were changed by hand.");
  for (const std::string& name :
       contents.configuration.empty() ? plans.get_configuration_names() : std::vector{contents.configuration})
    html += render_configuration_section(plans.get_configuration(name), plans, fingerprint);
  std::vector<CaseResult> results;
  for (const auto& [fold_directory, panels] : contents.folds)
    html += render_fold_section(fold_directory, panels, dataset.labels, results);
  if (!results.empty()) html += render_worst_cases_section(context, contents, plans, dataset, results);
  return html + "</html>\n";
}

}  // namespace nnunet
