#include "benchmark/sweep.h"
#include "cli/network_options.h"

using namespace nnunet;

int main(int argc, char** argv) {
  SweepOptions options;
  std::vector<fs::path> merge_directories;
  Command command(
      "Measures throughput and latency on noise. Run it again with other devices or nodes, and the same -o, "
      "to see scaling.");
  command
      .add_required_option("-o", options.output_directory,
                           "the directory of results; those already there are kept")
      .add_option("--task", options.task,
                  "whose networks: Heart, Liver, Prostate, Hippocampus or a YAML file")
      .add_option("--modes", options.modes, "what to time")
      .add_option("--dimensions", options.dimensions, "2, 3 or both (default: both)")
      .add_option("--precisions", options.precisions, "(default: fp32 on a CPU; tf32 and fp16 on a GPU)")
      .add_option("--batches", options.batch_sizes, "patches per device (default: 1, 2, 4 and so on to 256)")
      .add_option("--warm_up", options.warm_up_step_count, "steps that are not timed")
      .add_option("--steps", options.step_count, "steps in each repeat")
      .add_option("--repeats", options.repeat_count, "repeats, over which the variation is taken")
      .add_option("--merge", merge_directories, "measure nothing, but add the results in these directories")
      .add_overwrite_option(options.overwrite)
      .add_option("-device", options.engine.device, "auto, cpu or cuda");
  add_rank_option(command, options.engine);
  return command.run(argc, argv, [&](const Context& context) {
    if (merge_directories.empty()) {
      run_sweep(context, options);
    } else {
      summarize_sweeps(context, options.output_directory, merge_directories, options.overwrite);
    }
  });
}
