#include "cli/command.h"
#include "model_archive/model_archive.h"

using namespace nnunet;

int main(int argc, char** argv) {
  std::string dataset;
  ExportOptions options;
  return Command("Packs trained models into a zip file.")
      .add_required_option("-d", dataset, "dataset")
      .add_required_option("-o", options.output_file, "the zip file")
      .add_option("-c", options.configurations,
                  "configurations (default: the trained ones of the usual four)")
      .add_option("-tr", options.trainer, "trainer")
      .add_option("-p", options.plans, "plans")
      .add_option("-f", options.folds, "folds")
      .add_option("-chk", options.checkpoints, "checkpoints")
      .add_option("--not_strict", options.should_skip_missing, "skip configurations that are not trained")
      .add_option("--exp_cv_preds", options.should_include_predictions,
                  "include the masks and per-case metrics from cross-validation, which name the cases")
      .add_option("--overwrite", options.overwrite, "replace a file that this command did not write")
      .run(argc, argv, [&](const Context& context) {
        const Workspace workspace = Workspace::from_environment(context);
        export_models(context, workspace, workspace.resolve_dataset_name(dataset), options);
      });
}
