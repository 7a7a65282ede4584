// The label definitions of a dataset, and their mapping to network output channels.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "labels/label_rule.h"
#include "tensor/volume.h"

namespace nnunet {

// A foreground class (one label) or region (a set of labels) that is predicted and evaluated.
struct Target {
  std::string name;
  std::vector<int> labels;
  bool is_tuple = false;  // `get_key` formats the labels as a Python tuple

  std::string get_key() const;  // as in summary.json: "2", "(1, 2)" or "(3,)"
  bool contains(int label) const;
};

// One channel of a network's logits, and the declared label value that it produces in a mask.
struct OutputChannel {
  std::string name;
  int label;
};

// The library uses consecutive labels from 0. `declared_values[label]` is the value that files have for
// `label`.
struct LabelScheme {
  std::vector<std::string> names;  // one per entry of dataset.json
  int label_count = 0;             // includes background, excludes the ignore label
  std::optional<int> ignore_label;
  std::vector<Target> targets;   // the foreground classes or regions
  std::vector<int> class_order;  // the label assigned to each region; empty without regions
  std::vector<int> declared_values;

  bool has_regions() const { return !class_order.empty(); }
  int get_output_channel_count() const {
    return has_regions() ? static_cast<int>(targets.size()) : label_count;
  }
  std::vector<OutputChannel> get_output_channels() const;
  std::vector<Target> get_declared_targets() const;
  std::optional<int> get_declared_ignore_label() const;
  bool has_left_right_pairs() const;

  // Returns the label for a selection of LabelRule.
  Label get_label(Label selection) const {
    return has_regions() && selection > 0 ? static_cast<Label>(class_order[selection - 1]) : selection;
  }

  // Applies LabelRule to one voxel, whose logit for channel c is `logits[c * stride]`.
  Label logits_to_label(const float* logits, Index stride) const {
    return get_label(LabelRule{has_regions()}.compute_selection(get_output_channel_count(),
                                                                [&](int c) { return logits[c * stride]; }));
  }
};

}  // namespace nnunet
