#include "cli/command.h"
#include "planning/planner.h"

using namespace nnunet;

int main(int argc, char** argv) {
  std::string source_dataset, target_dataset, source_plans, target_plans;
  bool overwrite = false;
  return Command("Copies plans to another dataset, to pretrain there.")
      .add_required_option("-s", source_dataset, "the dataset that has the plans")
      .add_required_option("-t", target_dataset, "the dataset that gets them")
      .add_required_option("-sp", source_plans, "the plans' name")
      .add_option("-tp", target_plans, "their name in the target (default: the same)")
      .add_overwrite_option(overwrite)
      .run(argc, argv, [&](const Context& context) {
        const Workspace workspace = Workspace::from_environment(context);
        move_plans(workspace, workspace.resolve_dataset_name(source_dataset),
                   workspace.resolve_dataset_name(target_dataset), source_plans, target_plans, overwrite);
      });
}
