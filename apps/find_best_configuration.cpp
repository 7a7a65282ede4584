#include "cli/command.h"
#include "evaluate/selection.h"

using namespace nnunet;

int main(int argc, char** argv) {
  std::string dataset;
  SelectionOptions options;
  return Command("Picks the model, or the pair of models, that cross-validates best, and its postprocessing.")
      .add_required_option("DATASET", dataset, "dataset")
      .add_option("-c", options.configurations,
                  "configurations (default: 2d 3d_fullres 3d_lowres 3d_cascade_fullres)")
      .add_option("-tr", options.trainers, "trainers")
      .add_option("-p", options.plans, "plans")
      .add_option("-f", options.folds, "folds")
      .add_option("--disable_ensembling", options.disable_ensembling, "try single models only")
      .add_option("--no_overwrite", options.should_reuse_ensembles, "reuse ensembles that are up to date")
      .add_overwrite_option(options.overwrite)
      .add_worker_option("-np")
      .run(argc, argv, [&](const Context& context) {
        const Workspace workspace = Workspace::from_environment(context);
        find_best_configuration(context, workspace, workspace.resolve_dataset_name(dataset), options);
      });
}
