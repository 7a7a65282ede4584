#include "cli/command.h"
#include "onnx_export/onnx_export.h"

using namespace nnunet;

int main(int argc, char** argv) {
  ModelSelection model;
  fs::path output_path;
  bool overwrite = false;
  return Command(
             "Writes a trained network as an ONNX file, with its preprocessing described in the metadata.")
      .add_required_option("-m", model.path, "the model's directory, one of its folds, or an exported zip")
      .add_required_option("-o", output_path, "the .onnx file")
      .add_option("-f", model.folds, "folds to average (default: all that are trained)")
      .add_option("-chk", model.checkpoint, "checkpoint")
      .add_option("--trust_trainer", model.trust_trainer,
                  "confirm that an unknown trainer uses the network in the plans")
      .add_option("--overwrite", overwrite, "replace a file that this command did not write")
      .run(argc, argv, [&](const Context& context) { export_onnx(context, model, output_path, overwrite); });
}
