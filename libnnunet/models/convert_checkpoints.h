// Converts the .pth checkpoints of finished folds to .safetensors.
#pragma once

#include "platform/files.h"
#include "runtime/context.h"

namespace nnunet {

struct ConversionOptions {
  std::vector<fs::path> directories;  // searched recursively for fold directories
  std::vector<std::string> checkpoints{"checkpoint_final.pth", "checkpoint_best.pth"};
  bool should_keep_pth = false;  // otherwise a .pth is removed once the new file reads back identically
  bool overwrite = false;        // also replace a .safetensors file that has other contents
};

void convert_checkpoints(const Context& context, const ConversionOptions& options);

}  // namespace nnunet
