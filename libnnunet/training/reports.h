// The HTML reports of a dataset and of a model.
#pragma once

#include "dataset/workspace.h"
#include "outputs/output_directory.h"
#include "report/page.h"

namespace nnunet {

// The constructor locks the HTML file and checks that it can be written.
class ReportFile {
 public:
  ReportFile(const fs::path& file, bool overwrite) : path_(file), file_(file, {"report", overwrite}) {}

  void write_dataset_report(const Context& context, const Workspace& workspace,
                            const std::string& dataset_name, const std::string& plans_name);
  void write_model_report(const Context& context, const Workspace& workspace,
                          const fs::path& model_directory);

 private:
  void write_page(const Context& context, const PageContents& contents);

  fs::path path_;
  OutputFile file_;
};

}  // namespace nnunet
