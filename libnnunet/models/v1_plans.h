// Converts the plans.pkl of nnU-Net v1 to plans.json and dataset.json.
#pragma once

#include "formats/json.h"

namespace nnunet {

class V1Plans {
 public:
  explicit V1Plans(const fs::path& file);

  int get_stage_count() const { return static_cast<int>(get_json_member(json_, "plans_per_stage").size()); }

  // The result has one configuration.
  Json make_plans_json(const std::string& dataset_name, int stage) const;
  // Labels are named label_N.
  Json make_dataset_json() const;

 private:
  Json make_configuration_json(const Json& stage_plans) const;

  Json json_;
};

}  // namespace nnunet
