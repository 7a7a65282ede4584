#include "cli/command.h"
#include "models/v1_model.h"

using namespace nnunet;

int main(int argc, char** argv) {
  V1ModelOptions options;
  fs::path output_directory;
  return Command("Converts a trained model of nnU-Net v1 to a model directory.")
      .add_required_option("-i", options.directory, "the v1 model's directory, with plans.pkl and fold_N")
      .add_required_option("-o", output_directory, "the new model's directory")
      .add_option("-f", options.folds, "folds (default: all that are trained)")
      .add_option("-chk", options.checkpoint, "checkpoint, such as model_best")
      .add_option("--dataset_json", options.dataset_file, "the task's dataset.json, for the labels' names")
      .add_option("--trust_trainer", options.trust_trainer,
                  "confirm that an unknown trainer uses the default network")
      .run(argc, argv, [&](const Context& context) { convert_v1_model(context, options, output_directory); });
}
