#include "models/extra_heads.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <string>
#include <vector>

namespace nnunet {
namespace {

constexpr auto kHeadWords = std::to_array<std::string_view>(
    {"head", "heads", "seg", "aux", "auxiliary", "classifier", "classifiers", "classification", "cls", "clf",
     "fc", "regressor", "regression", "projector", "recon", "reconstruction", "decoder"});
constexpr auto kInnerModuleWords = std::to_array<std::string_view>(
    {"attention", "attn", "gate", "gates", "se", "input", "stem", "bottleneck"});

// Splits snake_case and CamelCase into lower-case words, and drops digits.
std::vector<std::string> split_words(std::string_view identifier) {
  std::vector<std::string> words(1);
  bool follows_lower_case = false;
  for (const unsigned char character : identifier) {
    if (std::isalpha(character) == 0 || (follows_lower_case && std::isupper(character) != 0))
      words.emplace_back();
    if (std::isalpha(character) != 0) words.back() += static_cast<char>(std::tolower(character));
    follows_lower_case = std::islower(character) != 0;
  }
  return words;
}

}  // namespace

bool is_head_tensor(std::string_view name) {
  for (const std::string_view parent : {"decoder.", "encoder."}) {
    if (name.starts_with(parent)) name.remove_prefix(parent.size());
  }
  const std::vector<std::string> words = split_words(name.substr(0, name.find('.')));
  return std::ranges::find_first_of(words, kHeadWords) != words.end() &&
         std::ranges::find_first_of(words, kInnerModuleWords) == words.end();
}

}  // namespace nnunet
