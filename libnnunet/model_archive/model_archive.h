// Exports and installs trained models as zip files in nnU-Net's layout.
#pragma once

#include "evaluate/selection.h"

namespace nnunet {

struct ExportOptions {
  fs::path output_file;
  // Empty: the trained ones among nnU-Net's four default configurations.
  std::vector<std::string> configurations;
  std::string trainer = "nnUNetTrainer", plans = "nnUNetPlans";
  std::vector<std::string> folds = kDefaultFolds;
  std::vector<std::string> checkpoints{"checkpoint_final.pth"};
  bool should_skip_missing = false;
  bool should_include_predictions = false;  // also export the validation masks and per-case metrics
  bool overwrite = false;                   // replace an output file that this command did not write
};

// The zip contains no training case's name, path or voxels, except those that `should_include_predictions`
// adds.
void export_models(const Context& context, const Workspace& workspace, const std::string& dataset,
                   const ExportOptions& options);

// Installs `archive` into `results_directory`, and returns the model directories. Nothing is installed unless
// the whole archive is valid, and each model directory is swapped in as a unit. With `overwrite`, all
// training outputs of an existing model are removed. Without it, an existing file with different contents is
// an error.
std::vector<fs::path> install_models(const fs::path& archive, const fs::path& results_directory,
                                     bool overwrite);

}  // namespace nnunet
