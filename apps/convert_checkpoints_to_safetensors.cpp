#include "cli/command.h"
#include "models/convert_checkpoints.h"

using namespace nnunet;

int main(int argc, char** argv) {
  ConversionOptions options;
  return Command(
             "Converts the .pth checkpoints of finished folds to .safetensors, which nnU-Net reads from 2.9 "
             "on.")
      .add_required_option("-i", options.directories, "folds, models or any directories above them")
      .add_option("-chk", options.checkpoints, "checkpoints")
      .add_option("--keep_pth", options.should_keep_pth,
                  "keep each .pth file after its conversion is verified")
      .add_option("--overwrite", options.overwrite, "replace a .safetensors file that has other contents")
      .run(argc, argv, [&](const Context& context) { convert_checkpoints(context, options); });
}
