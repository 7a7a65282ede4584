#include "labels/label_scheme.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

namespace nnunet {

std::string Target::get_key() const {
  if (!is_tuple) return std::to_string(labels[0]);
  return fmt::format("({}{})", fmt::join(labels, ", "), labels.size() == 1 ? "," : "");
}

bool Target::contains(int label) const { return std::ranges::contains(labels, label); }

std::vector<OutputChannel> LabelScheme::get_output_channels() const {
  std::vector<OutputChannel> output_channels;
  if (!has_regions()) output_channels.push_back({"background", 0});
  for (std::size_t i = 0; i < targets.size(); ++i)
    output_channels.push_back(
        {targets[i].name, declared_values[has_regions() ? class_order[i] : targets[i].labels[0]]});
  return output_channels;
}

std::vector<Target> LabelScheme::get_declared_targets() const {
  std::vector<Target> declared_targets = targets;
  for (Target& target : declared_targets) {
    for (int& label : target.labels) label = declared_values[label];
  }
  return declared_targets;
}

std::optional<int> LabelScheme::get_declared_ignore_label() const {
  return ignore_label ? std::optional(declared_values[*ignore_label]) : std::nullopt;
}

bool LabelScheme::has_left_right_pairs() const {
  std::set<std::vector<std::string>> tokenized_names;
  for (const std::string& name : names) {
    // Split `name` into lower-case words at non-alphanumeric characters and at camelCase boundaries.
    std::vector<std::string> words(1);
    unsigned char previous_character = 0;
    for (const unsigned char character : name) {
      if (std::isalnum(character) == 0 ||
          (std::isupper(character) != 0 && std::islower(previous_character) != 0))
        words.emplace_back();
      if (std::isalnum(character) != 0) words.back() += static_cast<char>(std::tolower(character));
      previous_character = character;
    }
    std::erase(words, "");
    tokenized_names.insert(words);
  }
  return std::ranges::any_of(tokenized_names, [&](const std::vector<std::string>& words) {
    auto mirrored_words = words;
    for (const auto& [left, right] : {std::pair{"left", "right"}, {"l", "r"}, {"lt", "rt"}}) {
      std::ranges::replace(mirrored_words, std::string(left), right);
    }
    return mirrored_words != words && tokenized_names.contains(mirrored_words);
  });
}

}  // namespace nnunet
