#include "cli/network_options.h"
#include "training/auto_train.h"

using namespace nnunet;

int main(int argc, char** argv) {
  AutoTrainOptions options;
  TrainOptions& train_options = options.training;
  Command command(
      "Checks, plans, preprocesses, trains and validates a dataset, and leaves a model and its report.");
  command
      .add_required_option("DATASET_DIR", options.dataset_directory,
                           "with dataset.json, imagesTr and labelsTr")
      .add_option("-o", options.output_directory, "the directory for everything (default: nnunet_NAME)")
      .add_option("--time", options.time_budget,
                  "for the whole job, such as 30m or 2h (default: the recipe's; 20m for fast)")
      .add_option("-c", train_options.model.configuration, "configuration (default: 3d_fullres, or else 2d)")
      .add_option("-tr", train_options.model.trainer, "trainer: a preset or a YAML recipe")
      .add_option("-pl", options.planner, "planner: a preset or a YAML file")
      .add_option("--set", train_options.recipe_overrides, "changes to the recipe, such as seed=1")
      .add_option("--c", train_options.resume, "continue a job that was stopped")
      .add_option("--overwrite", train_options.overwrite, "discard the earlier model");
  add_engine_options(command, train_options.engine);
  return command.run(argc, argv, [&](const Context& context) { run_auto_train(context, options); });
}
