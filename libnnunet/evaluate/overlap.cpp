#include "evaluate/overlap.h"

#include "base/statistics.h"

namespace nnunet {
namespace {

Json make_metrics_json(const OverlapCounts& overlap) {
  return {{"Dice", overlap.compute_dice()},
          {"FN", overlap.false_negative_count},
          {"FP", overlap.false_positive_count},
          {"IoU", overlap.compute_iou()},
          {"TN", overlap.true_negative_count},
          {"TP", overlap.true_positive_count},
          {"n_pred", overlap.true_positive_count + overlap.false_positive_count},
          {"n_ref", overlap.true_positive_count + overlap.false_negative_count}};
}

Json compute_mean_metrics(const std::vector<Json>& rows) {
  Json mean;
  for (const std::string& key : list_json_keys(make_metrics_json({}))) {
    std::vector<double> column(rows.size());
    std::ranges::transform(rows, column.begin(), [&](const Json& row) { return row[key].get<double>(); });
    mean[key] = compute_nan_mean(column);
  }
  return mean;
}

bool is_background(const Target& target) { return target.labels == std::vector{0}; }

}  // namespace

double EvaluationSummary::compute_dice(std::size_t target_index) const {
  std::vector<double> values(cases.size());
  std::ranges::transform(cases, values.begin(), [&](const CaseMetrics& case_metrics) {
    return case_metrics.overlaps[target_index].compute_dice();
  });
  return compute_nan_mean(values);
}

double EvaluationSummary::compute_mean_dice() const {
  std::vector<double> values;
  for (std::size_t t = 0; t < targets.size(); ++t) {
    if (!is_background(targets[t])) values.push_back(compute_dice(t));
  }
  return compute_nan_mean(values);
}

std::vector<std::string> EvaluationSummary::list_absent_targets() const {
  std::vector<std::string> names;
  for (std::size_t t = 0; t < targets.size(); ++t) {
    if (std::isnan(compute_dice(t))) names.push_back(targets[t].name);
  }
  return names;
}

Json EvaluationSummary::to_json() const {
  Json per_case_metrics = Json::array(), means = Json::object();
  for (const CaseMetrics& case_metrics : cases) {
    Json metrics;
    for (std::size_t t = 0; t < targets.size(); ++t)
      metrics[targets[t].get_key()] = make_metrics_json(case_metrics.overlaps[t]);
    per_case_metrics.push_back({{"metrics", std::move(metrics)},
                                {"prediction_file", case_metrics.prediction_file.string()},
                                {"reference_file", case_metrics.truth_file.string()}});
  }
  std::vector<Json> foreground_means;
  for (std::size_t t = 0; t < targets.size(); ++t) {
    std::vector<Json> rows(cases.size());
    std::ranges::transform(cases, rows.begin(), [&](const CaseMetrics& case_metrics) {
      return make_metrics_json(case_metrics.overlaps[t]);
    });
    const Json& mean = means[targets[t].get_key()] = compute_mean_metrics(rows);
    if (!is_background(targets[t])) foreground_means.push_back(mean);
  }
  Json result{{"foreground_mean", compute_mean_metrics(foreground_means)},
              {"mean", means},
              {"metric_per_case", std::move(per_case_metrics)}};
  if (!list_absent_targets().empty()) set_extra_field(result, "absent", list_absent_targets());
  return result;
}

}  // namespace nnunet
