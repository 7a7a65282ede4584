// Line and scatter charts as SVG, for a standalone file or for embedding in HTML.
#pragma once

#include "report/curves.h"

namespace nnunet {

struct Chart {
  std::string title, x_label;
  std::vector<Curve> curves;
  bool has_lines = true;  // false: a scatter plot
  bool is_log_x = false;  // base-2 logarithmic x axis

  std::string to_svg() const;
};

}  // namespace nnunet
