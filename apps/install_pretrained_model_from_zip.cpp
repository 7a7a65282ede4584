#include "cli/command.h"
#include "model_archive/model_archive.h"

using namespace nnunet;

int main(int argc, char** argv) {
  fs::path archive_path;
  bool overwrite = false;
  return Command("Unpacks exported models into nnUNet_results.")
      .add_required_option("ZIP", archive_path, "the zip file")
      .add_option("--overwrite", overwrite, "replace a model that is already there, with all its folds")
      .run(argc, argv, [&](const Context& context) {
        for (const fs::path& model_directory :
             install_models(archive_path, Workspace::from_environment(context).results_directory, overwrite))
          context.log("Installed {}", model_directory.string());
      });
}
