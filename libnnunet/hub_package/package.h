// Writes a dataset's trained models in the layout of a repository of nnU-Net's hub.
#pragma once

#include "dataset/workspace.h"

namespace nnunet {

struct PackageOptions {
  fs::path output_directory;
  std::vector<std::string> variants;  // names of model directories; empty for all that are complete
  bool is_fold_all_only = false;
  bool is_data_private = false;
  bool overwrite = false;
};

// Writes templates of dataset.yaml and hub.yaml if they are missing, and throws while either is incomplete.
// The validation masks, case names and splits are included, unless dataset.yaml says that the data is private
// and does not share them.
void package_models(const Context& context, const Workspace& workspace, const std::string& dataset,
                    const PackageOptions& options);

}  // namespace nnunet
