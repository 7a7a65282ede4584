// Benchmark tasks: dataset properties to plan networks from, read from a preset in plans/benchmarks or from a
// YAML file of the same format.
#pragma once

#include "training/fold_data.h"

namespace nnunet {

struct BenchmarkTask {
  std::string name;
  Json settings;

  explicit BenchmarkTask(const std::string& name_or_file);

  ModelDescription plan_model(const std::string& configuration) const;

  // Returns the real dataset's preprocessed directory, or nullopt if `workspace` has none for
  // `configuration`.
  std::optional<fs::path> find_real_dataset(const Workspace& workspace,
                                            const std::string& configuration) const;
};

// Writes four preprocessed phantoms, each about 1.25 times the patch size, to `directory`.
FoldCases write_phantom_cases(const fs::path& directory, const ModelDescription& model);

// Returns the initial weights with every norm weight set to 1. Residual blocks otherwise start with a norm
// weight of 0, and zeros multiply faster than realistic values.
Buffer<float> make_benchmark_weights(const Graph& network);

// Calls `allocate`, which creates the session and returns the bytes of host memory that it needs. Returns
// false if any rank exceeds its memory budget or runs out of GPU memory.
bool fits_in_memory(const Context& context, const std::function<Index()>& allocate);

}  // namespace nnunet
