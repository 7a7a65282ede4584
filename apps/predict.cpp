#include "cli/predict_command.h"

using namespace nnunet;

int main(int argc, char** argv) {
  Command command(
      "Segments images with a trained model, given by its directory (-m) or by dataset and configuration.");
  PredictCommand prediction(command);
  return command.run(argc, argv, [&](const Context& context) { prediction.run(context); });
}
