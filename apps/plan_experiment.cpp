#include "cli/planning_options.h"

using namespace nnunet;

int main(int argc, char** argv) {
  PlannerOptions options;
  Command command("Makes plans from dataset.json and the fingerprint. No images are needed.");
  add_planner_options(command, options);
  return run_on_datasets(command, argc, argv,
                         [&](const Context& context, const Workspace& workspace, const std::string& dataset) {
                           plan_experiment(context, workspace, dataset, options);
                         });
}
