// Extracts a zip of models with any top-level layout, and maps its contents to paths in nnUNet_results.
#pragma once

#include <map>

#include "platform/files.h"

namespace nnunet {

// Keys are relative to nnUNet_results. Values are the unpacked paths.
struct UnpackedArchive {
  std::map<fs::path, fs::path> model_directories;
  std::map<fs::path, fs::path> dataset_files;  // outside the models, such as inference_information.json
};

// Verifies every entry. `directory` must be empty.
UnpackedArchive unpack_archive(const fs::path& archive, const fs::path& directory);

}  // namespace nnunet
