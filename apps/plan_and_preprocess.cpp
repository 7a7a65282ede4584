#include "cli/planning_options.h"
#include "preprocess/preprocess.h"

using namespace nnunet;

int main(int argc, char** argv) {
  Command command("Checks and fingerprints datasets, makes their plans, and preprocesses them.");
  FingerprintArguments fingerprint_arguments(command);
  PlannerOptions planner_options;
  PreprocessOptions preprocess_options;
  bool should_skip_preprocessing = false;
  add_planner_options(command, planner_options);
  command
      .add_option("-c", preprocess_options.configurations,
                  "configurations to preprocess (default: 2d 3d_fullres 3d_lowres)")
      .add_option("--no_pp", should_skip_preprocessing, "stop after planning")
      .add_worker_option("-np")
      .add_worker_option("-npfp");
  return run_on_datasets(command, argc, argv,
                         [&](const Context& context, const Workspace& workspace, const std::string& dataset) {
                           fingerprint_arguments.run(context, workspace, dataset);
                           preprocess_options.plans =
                               plan_experiment(context, workspace, dataset, planner_options);
                           if (!should_skip_preprocessing)
                             preprocess_dataset(context, workspace, dataset, preprocess_options);
                         });
}
