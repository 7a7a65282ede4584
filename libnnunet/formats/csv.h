// Formatting of CSV cells.
#pragma once

#include <fmt/format.h>

#include <cmath>
#include <span>
#include <string>

namespace nnunet {

// A leading apostrophe stops a spreadsheet from parsing `text` as a formula, a number or a date.
inline std::string quote_csv_cell(const std::string& text, bool should_prefix_apostrophe) {
  std::string cell = should_prefix_apostrophe ? "\"'" : "\"";
  for (const char character : text) cell.append(character == '"' ? 2 : 1, character);
  return cell + '"';
}

// Quotes a name, and adds the apostrophe unless it starts with a letter or a non-ASCII character.
inline std::string format_text_cell(const std::string& text) {
  const auto first_byte = static_cast<unsigned char>(text.c_str()[0]);
  return quote_csv_cell(text, std::isalpha(first_byte) == 0 && first_byte < 0x80);
}

// Formats the end of a row: each value with a leading comma, NaN as an empty cell, and then CRLF.
inline std::string format_number_cells(std::span<const double> values) {
  std::string cells;
  for (const double value : values) cells += std::isnan(value) ? "," : fmt::format(",{:.7g}", value);
  return cells + "\r\n";
}

}  // namespace nnunet
