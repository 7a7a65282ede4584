// nnU-Net's standard benchmark: seconds per epoch for 2d, 3d_fullres, 3d_fullres on dummy data ("dummy"), and
// 3d_fullres with three times the batch size ("large").
#pragma once

#include "backends/engine.h"
#include "dataset/workspace.h"

namespace nnunet {

struct StandardBenchmarkOptions {
  std::vector<std::string> tasks{"Heart", "Liver", "Prostate"};
  std::vector<std::string> run_names{"2d", "3d_fullres", "dummy", "large"};
  std::optional<int> step_count;  // time this many steps and extrapolate, instead of five epochs
  EngineOptions engine;
  fs::path output_directory;  // for benchmark.md, .csv and .json; empty: write no files
  bool overwrite = false;     // also replace files that this command did not write
};

void run_standard_benchmark(const Context& context, const Workspace& workspace,
                            StandardBenchmarkOptions options);

}  // namespace nnunet
