#include "cli/network_options.h"

using namespace nnunet;

int main(int argc, char** argv) {
  PredictOptions options;
  Command command("Segments images with the trained model in a directory. The same as nnunet_predict -m.");
  command.add_required_option("-m", options.pipeline.model.path,
                              "the model's directory, one of its folds, or an exported zip");
  add_prediction_options(command, options);
  return command.run(argc, argv, [&](const Context& context) { predict_files(context, options); });
}
