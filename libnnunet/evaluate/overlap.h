// The overlap metrics of a set of cases, and nnU-Net's summary.json.
#pragma once

#include "dataset/labels.h"
#include "formats/json.h"
#include "labels/overlap_counts.h"

namespace nnunet {

struct CaseMetrics {
  fs::path truth_file, prediction_file;
  std::vector<OverlapCounts> overlaps;
};

struct EvaluationSummary {
  std::vector<Target> targets;
  std::vector<CaseMetrics> cases;

  // Mean over the cases whose truth or prediction has the target.
  double compute_dice(std::size_t target_index) const;
  double compute_mean_dice() const;  // mean over the foreground targets that occur in any mask
  std::vector<std::string> list_absent_targets() const;
  Json to_json() const;
};

}  // namespace nnunet
