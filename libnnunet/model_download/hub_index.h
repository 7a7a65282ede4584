// The index of nnU-Net's model hub: selecting, searching and describing its models.
#pragma once

#include "formats/json.h"

namespace nnunet {

// One trained configuration in a repository. Every field is safe to use in a path or URL.
struct HubModel {
  std::string repository;  // OWNER/NAME
  std::string revision;    // a commit hash
  std::string dataset, variant;
  std::vector<std::string> folds;
};

struct HubSelection {
  std::string name;                // a repository, or a dataset's short name, nnU-Net name or number
  std::string variant;             // any unique part of its name; empty for the default
  std::vector<std::string> folds;  // empty: "all" if the model has it, and otherwise 0 to 4
  std::string revision;            // a commit hash; empty for the one in the index
};

struct HubQuery {
  std::vector<std::string> words;  // each must start a word of a dataset's name, description or labels
  std::string label, channel, license, modality;
  bool is_commercial = false;  // excludes weights with a non-commercial licence
};

// Both throw unless the text has the form that they name, and return it.
std::string validate_repository(std::string repository);
std::string validate_commit_hash(std::string revision);

class HubIndex {
 public:
  explicit HubIndex(Json json);

  HubModel resolve_model(const HubSelection& selection) const;

  // The index's entries for `model` and its dataset.
  Json describe_model(const HubModel& model) const;

  // One summary for each matching model.
  Json search_models(const HubQuery& query) const;

 private:
  const Json& get_record(const std::string& repository) const;
  const Json& get_dataset(const Json& record) const;
  std::string find_dataset(const std::string& name) const;

  Json json_;
};

}  // namespace nnunet
