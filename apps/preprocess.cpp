#include "preprocess/preprocess.h"

#include "cli/planning_options.h"

using namespace nnunet;

int main(int argc, char** argv) {
  PreprocessOptions options;
  Command command("Crops, normalises and resamples the training cases. Cases that are up to date are kept.");
  command.add_option("-plans_name", options.plans, "plans, by name or as a YAML overlay")
      .add_option("-c", options.configurations, "configurations (default: 2d 3d_fullres 3d_lowres)")
      .add_worker_option("-np --num_processes");
  return run_on_datasets(command, argc, argv,
                         [&](const Context& context, const Workspace& workspace, const std::string& dataset) {
                           preprocess_dataset(context, workspace, dataset, options);
                         });
}
