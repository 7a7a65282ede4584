#include "cli/command.h"
#include "evaluate/selection.h"

using namespace nnunet;

int main(int argc, char** argv) {
  std::string dataset;
  ModelName model{"3d_fullres"};
  std::vector<std::string> folds = kDefaultFolds;
  fs::path output_directory;
  bool overwrite = false;
  return Command("Gathers the validation masks of a model's folds, and scores them together.")
      .add_required_option("DATASET", dataset, "dataset")
      .add_option("-c", model.configuration, "configuration")
      .add_option("-tr", model.trainer, "trainer")
      .add_option("-p", model.plans, "plans")
      .add_option("-f", folds, "folds")
      .add_option("-o", output_directory,
                  "the directory for the results (default: crossval_results_folds_... in the model's)")
      .add_overwrite_option(overwrite)
      .run(argc, argv, [&](const Context& context) {
        const Workspace workspace = Workspace::from_environment(context);
        log_evaluation_summary(
            context, accumulate_crossval_results(context, workspace, workspace.resolve_dataset_name(dataset),
                                                 model, folds, output_directory, overwrite));
      });
}
