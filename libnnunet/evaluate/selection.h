// Accumulates cross-validation results, and selects the best model or ensemble of two models.
#pragma once

#include "dataset/workspace.h"
#include "evaluate/evaluate.h"

namespace nnunet {

inline const std::vector<std::string> kDefaultFolds{"0", "1", "2", "3", "4"};

// The name of the subdirectory of a model that collects the validation masks of `folds`.
std::string get_crossval_directory_name(std::span<const std::string> folds);

// Describes the evaluation of `mask_directory` against the ground truth of `dataset`. `model_directory`
// contains plans.json and dataset.json.
Evaluation make_dataset_evaluation(const Workspace& workspace, const std::string& dataset,
                                   const fs::path& model_directory, const fs::path& mask_directory);

// Copies the validation masks of `folds` to `output_directory` and evaluates them. If `output_directory` is
// empty, the model's subdirectory get_crossval_directory_name(folds) is used.
EvaluationSummary accumulate_crossval_results(const Context& context, const Workspace& workspace,
                                              const std::string& dataset, const ModelName& model,
                                              std::span<const std::string> folds,
                                              const fs::path& output_directory = {}, bool overwrite = false);

struct SelectionOptions {
  std::vector<std::string> plans{"nnUNetPlans"}, trainers{"nnUNetTrainer"};
  // Empty: the trained ones among nnU-Net's four default configurations.
  std::vector<std::string> configurations;
  std::vector<std::string> folds = kDefaultFolds;
  bool disable_ensembling = false;
  bool should_reuse_ensembles = false;  // reuse an ensemble if its members' probabilities are unchanged
  bool overwrite = false;               // also replace files that this command did not write
};

// Also determines the postprocessing of the best candidate, and writes inference_information.json and
// inference_instructions.txt.
void find_best_configuration(const Context& context, const Workspace& workspace, const std::string& dataset,
                             const SelectionOptions& options);

}  // namespace nnunet
