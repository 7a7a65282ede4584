#include "cli/command.h"
#include "model_download/download.h"

using namespace nnunet;

int main(int argc, char** argv) {
  std::string url, sha256;
  bool overwrite = false;
  return Command("Downloads exported models and unpacks them into nnUNet_results.")
      .add_required_option("URL", url, "the zip file's address")
      .add_option("--overwrite", overwrite, "replace a model that is already there, with all its folds")
      .add_option("--sha256", sha256,
                  "the zip file's checksum; required for plain HTTP, except from this machine")
      .run(argc, argv, [&](const Context& context) {
        for (const fs::path& model_directory : download_models(
                 context, url, Workspace::from_environment(context).results_directory, overwrite, sha256))
          context.log("Installed {}", model_directory.string());
      });
}
