// Measures throughput and latency over dimensions, precisions and batch sizes, on the job's ranks. Each
// result is a separate file, so a sweep can resume, and jobs on other devices or node counts add to the same
// tables.
#pragma once

#include "backends/engine.h"
#include "formats/json.h"

namespace nnunet {

struct SweepOptions {
  fs::path output_directory;
  std::string task = "Hippocampus";
  std::vector<std::string> modes{"train", "predict"};
  std::vector<int> dimensions{2, 3};
  std::vector<std::string> precisions;  // empty: fp32 on a CPU, and tf32 and fp16 on a GPU
  std::vector<int> batch_sizes{1, 2, 4, 8, 16, 32, 64, 128, 256};  // per rank
  int warm_up_step_count = 3, step_count = 10, repeat_count = 3;
  EngineOptions engine;
  bool overwrite = false;  // also replace tables that no sweep wrote
};

void run_sweep(const Context& context, SweepOptions options);

// Copies the results in `merge_directories` into `output_directory`, then writes the tables and plots of all
// results there.
void summarize_sweeps(const Context& context, const fs::path& output_directory,
                      std::span<const fs::path> merge_directories = {}, bool overwrite = false);

// Throws if `summarize_sweeps` could not write its tables to `output_directory`.
void check_sweep_output(const fs::path& output_directory, bool overwrite);

// Computes throughput and latency statistics. `repeat_step_seconds[r][i]` is the duration of step i of repeat
// r.
Json compute_sweep_statistics(const std::vector<std::vector<double>>& repeat_step_seconds,
                              Index images_per_step);

}  // namespace nnunet
