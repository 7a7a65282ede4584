// A table of strings that renders as Markdown, CSV or HTML. Cells are escaped, so that they are never
// interpreted as markup or formulas.
#pragma once

#include <string>
#include <vector>

namespace nnunet {

struct Table {
  std::vector<std::string> column_names;
  std::vector<std::vector<std::string>> rows;

  std::string to_markdown() const;
  std::string to_csv() const;
  std::string to_html() const;
};

std::string escape_html(std::string_view text);

}  // namespace nnunet
