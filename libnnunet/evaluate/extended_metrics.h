// Implements the evaluation commands: writes nnU-Net's summary.json and, on request, CSV tables of extended
// metrics (surface distances, volumes and lesion counts).
#pragma once

#include "evaluate/evaluate.h"

namespace nnunet {

struct ReportOptions {
  fs::path summary_file;  // empty: summary.json in the prediction directory
  bool should_write_extended_metrics =
      false;               // also write NAME_cases.csv and NAME_statistics.csv next to the summary
  double tolerance = 1;    // surface Dice tolerance in mm
  bool overwrite = false;  // replace files that evaluation did not write
  std::vector<fs::path> protected_inputs;  // input files besides the masks that must never be replaced
};

void evaluate_and_report(const Context& context, const Evaluation& evaluation, const ReportOptions& options);

}  // namespace nnunet
