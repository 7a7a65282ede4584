// Options of the commands that read directories of masks.
#pragma once

#include "cli/command.h"
#include "dataset/description.h"
#include "evaluate/extended_metrics.h"
#include "planning/plans.h"

namespace nnunet {

// The paths of dataset.json and plans.json. They default to the copies in the prediction directory.
struct DescriptionFiles {
  fs::path dataset_path, plans_path;

  DescriptionFiles(Command& command, const std::string& dataset_flag, const std::string& plans_flag) {
    command.add_option(dataset_flag, dataset_path, "dataset.json (default: the one among the predictions)")
        .add_option(plans_flag, plans_path, "plans.json (default: the one among the predictions)");
  }

  ImageReader load_image_reader(const fs::path& prediction_directory) const {
    return Plans::read(plans_path.empty() ? prediction_directory / "plans.json" : plans_path).reader;
  }
  LabelScheme load_label_scheme(const fs::path& prediction_directory) const {
    return DatasetDescription::read(dataset_path.empty() ? prediction_directory / "dataset.json"
                                                         : dataset_path)
        .labels;
  }
};

struct EvaluationArguments {
  fs::path ground_truth_directory, prediction_directory;
  bool allow_missing = false;
  ReportOptions report_options;

  explicit EvaluationArguments(Command& command) {
    command.add_required_option("GT_DIR", ground_truth_directory, "the true masks")
        .add_required_option("PRED_DIR", prediction_directory, "the predicted masks")
        .add_option("-o", report_options.summary_file,
                    "the summary to write (default: PRED_DIR/summary.json)")
        .add_option("--chill", allow_missing, "allow true masks that have no prediction")
        .add_option("--details", report_options.should_write_extended_metrics,
                    "also write surface distances, volumes and lesion counts, as two CSV files")
        .add_option("--tolerance", report_options.tolerance, "of the surface Dice, in mm")
        .add_option("--overwrite", report_options.overwrite, "replace files that evaluation did not write")
        .add_worker_option("-np");
  }

  void run(const Context& context, Evaluation evaluation) const {
    evaluation.allow_missing = allow_missing;
    evaluate_and_report(context, evaluation, report_options);
  }
};

}  // namespace nnunet
