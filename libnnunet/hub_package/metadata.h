// The answers of a model's publisher, in the hub's dataset.yaml and hub.yaml.
#pragma once

#include "dataset/description.h"

namespace nnunet {

struct PackageMetadata {
  Json dataset, hub;

  // Writes a template for each file that `directory` lacks. Throws one error that lists all missing or
  // invalid answers.
  static PackageMetadata read(const fs::path& directory, const std::string& dataset_name,
                              const DatasetDescription& description, const std::vector<std::string>& variants,
                              bool is_data_private);

  bool is_data_private() const { return get_json_field(dataset, "private_data", false); }
  bool should_publish_cases() const {
    return !is_data_private() || get_json_field(dataset, "share_predictions", false);
  }

  // Keeps only the keys that prediction needs, and takes the descriptive ones from dataset.yaml.
  Json make_public_dataset_json(const DatasetDescription& description) const;
};

}  // namespace nnunet
