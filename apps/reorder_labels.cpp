#include "models/reorder_labels.h"

#include "cli/command.h"

using namespace nnunet;

int main(int argc, char** argv) {
  ModelSelection model;
  fs::path output_directory, labels_file;
  return Command("Writes a copy of a model, for prediction only, whose labels have other values.")
      .add_required_option("-i", model.path, "the model's directory, one of its folds, or an exported zip")
      .add_required_option("-o", output_directory, "the new model's directory")
      .add_required_option("-l", labels_file,
                           "JSON with each label's name and new value, such as a dataset.json")
      .add_option("-f", model.folds, "folds (default: all that are trained)")
      .add_option("-chk", model.checkpoint, "checkpoint; it is written as .safetensors")
      .add_option("--trust_trainer", model.trust_trainer,
                  "confirm that an unknown trainer uses the network in the plans")
      .run(argc, argv,
           [&](const Context& context) { reorder_labels(context, model, labels_file, output_directory); });
}
