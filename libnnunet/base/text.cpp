#include "base/text.h"

#include <fmt/ranges.h>
#include <libdeflate.h>

#include <algorithm>
#include <charconv>
#include <numeric>
#include <vector>

namespace nnunet {
namespace {

std::size_t compute_edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::ranges::iota(row, 0);
  for (const char character : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j < row.size(); ++j) {
      const std::size_t substitution_cost = diagonal + (character == b[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({substitution_cost, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

std::string to_lower_case(std::string_view text) {
  std::string lower_case_text(text);
  for (char& character : lower_case_text)
    character = static_cast<char>(std::tolower(static_cast<unsigned char>(character)));
  return lower_case_text;
}

bool is_yaml_file(std::string_view name) {
  const std::string lower_case_text = to_lower_case(name);
  return lower_case_text.ends_with(".yaml") || lower_case_text.ends_with(".yml");
}

std::optional<int> parse_integer(std::string_view text) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  return error == std::errc() && end == text.end() ? std::optional(value) : std::nullopt;
}

std::string format_suggestion(std::string_view input, std::span<const std::string> choices) {
  if (choices.empty()) return "there are none";
  const auto compute_distance = [&](const std::string& choice) {
    return compute_edit_distance(to_lower_case(input), to_lower_case(choice));
  };
  const std::string& nearest_choice = *std::ranges::min_element(choices, {}, compute_distance);
  if (compute_distance(nearest_choice) <= 1 + input.size() / 5)
    return fmt::format("did you mean {}?", nearest_choice);
  return fmt::format("the choices are {}", fmt::join(choices, ", "));
}

std::string compute_digest(std::string_view text) {
  return fmt::format("{:08x}{:08x}", libdeflate_crc32(0, text.data(), text.size()),
                     libdeflate_adler32(1, text.data(), text.size()));
}

}  // namespace nnunet
