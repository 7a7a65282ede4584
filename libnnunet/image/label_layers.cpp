#include "image/label_layers.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/text.h"

namespace nnunet {
namespace {

// "Left kidney" and "left_kidney" are the same name.
std::string normalize_name(std::string_view name) {
  std::string normalized_name = to_lower_case(name);
  std::erase_if(normalized_name, [](char letter) { return letter == ' ' || letter == '_' || letter == '-'; });
  return normalized_name;
}

const NamedLabel* find_label(std::span<const NamedLabel> named_labels, const std::string& name) {
  auto label = std::ranges::find(named_labels, name, &NamedLabel::name);
  if (label == named_labels.end()) {
    label = std::ranges::find(named_labels, normalize_name(name),
                              [](const NamedLabel& candidate) { return normalize_name(candidate.name); });
  }
  return label == named_labels.end() ? nullptr : &*label;
}

// The voxels of one layer that have one value.
struct Structure {
  std::string description;
  bool is_segment = false;
  const NamedLabel* label = nullptr;
  Label output_value = 0;
};

Structure identify_structure(Index layer, Label value, std::span<const StoredSegment> segments,
                             std::span<const NamedLabel> named_labels) {
  const auto segment = std::ranges::find_if(segments, [&](const StoredSegment& candidate) {
    return candidate.layer == layer && candidate.value == value;
  });
  if (segment == segments.end())
    return {.description = fmt::format("layer {}", layer), .output_value = value};
  const NamedLabel* label = find_label(named_labels, segment->name);
  if (label != nullptr && label->values.size() == 1) value = static_cast<Label>(label->values[0]);
  if (label != nullptr && !std::ranges::contains(label->values, value)) {
    fail("segment {:?} has the value {}, but dataset.json declares that region as {}", segment->name, value,
         label->values);
  }
  return {fmt::format("segment {:?}", segment->name), true, label, value};
}

using StructureMap = std::map<std::pair<Index, Label>, Structure>;  // by layer and stored value

void check_not_one_hot(const StructureMap& structures, Index channel_count) {
  std::set<Label> values;
  for (const auto& [key, structure] : structures) {
    if (structure.is_segment) return;
    values.insert(key.second);
  }
  require(channel_count == 1 || (values != std::set<Label>{1} && values != std::set<Label>{255}),
          "the labels are one-hot, with {} binary channels; save one label map in which each voxel has the "
          "value of its class (the argmax, if channel 0 is the background)",
          channel_count);
}

void check_distinct_values(const StructureMap& structures) {
  std::map<Label, const Structure*> structures_by_value;
  for (const auto& [key, structure] : structures) {
    const Structure& first_structure =
        *structures_by_value.emplace(structure.output_value, &structure).first->second;
    require(
        &first_structure == &structure || (first_structure.label != nullptr && structure.label != nullptr),
        "{} and {} would both get the label value {}; give each segment the name of its label in "
        "dataset.json, or save one label map",
        first_structure.description, structure.description, structure.output_value);
  }
}

}  // namespace

void merge_label_layers(Mask& mask, std::span<const StoredSegment> segments,
                        std::span<const NamedLabel> named_labels) {
  if (mask.channel_count == 1 && (segments.empty() || named_labels.empty())) return;
  StructureMap structures;
  for (Index layer = 0; layer < mask.channel_count; ++layer) {
    for_each_run(mask.get_channel(layer), [&](Label value, Index, Index) {
      if (value != 0 && !structures.contains({layer, value}))
        structures[{layer, value}] = identify_structure(layer, value, segments, named_labels);
    });
  }
  check_not_one_hot(structures, mask.channel_count);
  check_distinct_values(structures);

  Index overlap_count = 0;
  for (Index layer = 0; layer < mask.channel_count; ++layer) {
    for_each_run(mask.get_channel(layer), [&](Label value, Index begin, Index end) {
      if (value == 0) return;
      const std::span output = mask.get_channel(0).subspan(begin, end - begin);
      if (layer > 0) overlap_count += std::ssize(output) - std::ranges::count(output, 0);
      std::ranges::fill(output, structures.at({layer, value}).output_value);
    });
  }
  require(overlap_count == 0, "the {} layers overlap in {} voxels, and a voxel can have only one label",
          mask.channel_count, overlap_count);
  mask.channel_count = 1;
  mask.values.resize(mask.get_voxel_count());
}

}  // namespace nnunet
