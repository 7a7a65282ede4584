#include "cli/planning_options.h"
#include "preprocess/preprocess.h"

using namespace nnunet;

int main(int argc, char** argv) {
  PreprocessOptions options;
  bool should_keep_existing = false;
  Command command("Writes fg_sampling, nnU-Net 2.9's store of foreground locations, for preprocessed cases.");
  command.add_option("-plans_name", options.plans, "plans, by name or as a YAML overlay")
      .add_option("-c", options.configurations, "configurations (default: 2d 3d_fullres 3d_lowres)")
      .add_option("--keep_existing", should_keep_existing, "skip configurations that have a store")
      .add_worker_option("-np");
  return run_on_datasets(command, argc, argv,
                         [&](const Context& context, const Workspace& workspace, const std::string& dataset) {
                           extract_sampling_locations(context, workspace, dataset, options,
                                                      should_keep_existing);
                         });
}
