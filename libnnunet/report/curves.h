// Plots per-epoch curves as vertically stacked panels in a PNG file.
#pragma once

#include "platform/files.h"

namespace nnunet {

struct Curve {
  std::string name;
  std::vector<double> values;      // NaN marks a missing value
  std::vector<double> x_values{};  // empty: 0, 1, 2, ...
};

using Panels = std::vector<std::vector<Curve>>;

void plot_curves(const fs::path& file, const Panels& panels);

}  // namespace nnunet
