// The three root directories (raw datasets, preprocessed data, results), and the names of the datasets and
// models in them.
#pragma once

#include <optional>

#include "platform/files.h"
#include "runtime/context.h"

namespace nnunet {

struct ModelName;

struct Workspace {
  fs::path raw_directory;
  fs::path preprocessed_directory;
  fs::path results_directory;

  // Reads nnUNet_raw, nnUNet_preprocessed and nnUNet_results. An unset variable defaults to the subdirectory
  // of that name in the working directory, and this is logged.
  static Workspace from_environment(const Context& context);

  // Returns the directory name of a dataset specified as 4, Dataset004_Hippocampus or Task004_Hippocampus.
  std::string resolve_dataset_name(const std::string& name_or_id) const;
  std::vector<std::string> find_datasets_by_id(int id) const;

  // Returns the directory of a trained model. Throws if it does not exist.
  fs::path find_model_directory(const std::string& dataset, const ModelName& model) const;
};

// Returns the ID in "4", "Dataset004_Name" or "Task04_Name".
std::optional<int> parse_dataset_id(std::string_view name);

// The three names that identify a trained model within a dataset's results.
struct ModelName {
  std::string configuration;
  std::string trainer = "nnUNetTrainer";
  std::string plans = "nnUNetPlans";

  // Returns TRAINER__PLANS__CONFIGURATION, with `get_canonical_preset_name` applied to the first two.
  std::string get_directory_name() const;
};

// Returns the stem of a YAML file, or else the name itself. nnU-Net v1 names are mapped to their v2
// equivalents.
std::string get_canonical_preset_name(const std::string& name_or_file);

}  // namespace nnunet
