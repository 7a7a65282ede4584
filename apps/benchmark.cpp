#include "benchmark/standard.h"
#include "cli/network_options.h"

using namespace nnunet;

int main(int argc, char** argv) {
  StandardBenchmarkOptions options;
  bool is_short = false;
  Command command(
      "Times training on nnU-Net's standard tasks, beside its published times, and names the bottleneck.");
  command.add_option("--tasks", options.tasks, "presets, which include Hippocampus, or YAML files")
      .add_option("--runs", options.run_names, "which to time")
      .add_option("--short", is_short, "time a few steps and extrapolate: 2 on a CPU, 25 on a GPU")
      .add_option("--steps", options.step_count, "the same with this many")
      .add_option("-o", options.output_directory, "a directory for the table as Markdown, CSV and JSON")
      .add_overwrite_option(options.overwrite);
  add_engine_options(command, options.engine);
  add_rank_option(command, options.engine);
  return command.run(argc, argv, [&](const Context& context) {
    if (is_short && !options.step_count) options.step_count = options.engine.uses_gpu() ? 25 : 2;
    run_standard_benchmark(context, Workspace::from_environment(context), options);
  });
}
