// Downloads a model archive, verifies it and installs it.
#pragma once

#include "model_archive/model_archive.h"

namespace nnunet {

// Fetches an archive and installs it. `sha256` is verified unless it is empty.
std::vector<fs::path> download_models(const Context& context, const std::string& url,
                                      const fs::path& results_directory, bool overwrite,
                                      const std::string& sha256 = "");

}  // namespace nnunet
