#include "report/table.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>

#include "formats/csv.h"

namespace nnunet {
namespace {

template <class Escape>
std::string join_cells(const std::vector<std::string>& row, std::string_view separator, Escape escape_cell) {
  return absl::StrJoin(row, separator,
                       [&](std::string* out, const std::string& text) { *out += escape_cell(text); });
}

std::string escape_markdown_cell(const std::string& text) {
  return absl::StrReplaceAll(
      text, {{"\\", "\\\\"}, {"|", "\\|"}, {"<", "\\<"}, {"[", "\\["}, {"*", "\\*"}, {"\n", " "}});
}

// Escapes non-numeric text that a spreadsheet would evaluate as a formula (CSV injection).
std::string escape_csv_cell(const std::string& text) {
  double number = 0;
  if (text.empty() || absl::SimpleAtod(text, &number)) return text;
  return quote_csv_cell(text, text.find_first_of("=+-@\t\r") == 0);
}

}  // namespace

std::string escape_html(std::string_view text) {
  return absl::StrReplaceAll(
      text, {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}, {"'", "&#39;"}});
}

std::string Table::to_markdown() const {
  std::string text = "| " + join_cells(column_names, " | ", escape_markdown_cell) + " |\n|" +
                     join_cells(column_names, "|", [](const auto&) { return "---"; }) + "|\n";
  for (const auto& row : rows) text += "| " + join_cells(row, " | ", escape_markdown_cell) + " |\n";
  return text;
}

std::string Table::to_csv() const {
  std::string text = join_cells(column_names, ",", escape_csv_cell) + "\n";
  for (const auto& row : rows) text += join_cells(row, ",", escape_csv_cell) + "\n";
  return text;
}

std::string Table::to_html() const {
  std::string text = "<table><tr><th>" + join_cells(column_names, "</th><th>", escape_html) + "</th></tr>\n";
  for (const auto& row : rows)
    text += "<tr><td>" + join_cells(row, "</td><td>", escape_html) + "</td></tr>\n";
  return text + "</table>\n";
}

}  // namespace nnunet
