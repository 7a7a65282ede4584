// Renders a self-contained HTML report of a dataset or a model.
#pragma once

#include "report/curves.h"
#include "runtime/context.h"

namespace nnunet {

struct PageContents {
  std::string title;
  fs::path metadata_directory;  // contains dataset.json and, optionally, the fingerprint
  fs::path plans_file;
  std::string configuration;        // the model's configuration; empty: all configurations
  fs::path preprocessed_directory;  // for the overlay images; need not exist
  fs::path raw_directory;
  std::vector<std::pair<fs::path, Panels>> folds;  // each fold's directory and training curves
};

std::string render_page(const Context& context, const PageContents& contents);

}  // namespace nnunet
