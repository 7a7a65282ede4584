#include "training/reports.h"

#include "training/fold_directory.h"

namespace nnunet {

void ReportFile::write_page(const Context& context, const PageContents& contents) {
  file_.write([&](const fs::path& staged_file) { write_file(staged_file, render_page(context, contents)); });
  context.log("Wrote {}", path_.string());
}

void ReportFile::write_dataset_report(const Context& context, const Workspace& workspace,
                                      const std::string& dataset_name, const std::string& plans_name) {
  const fs::path preprocessed_directory = workspace.preprocessed_directory / dataset_name;
  write_page(context, {dataset_name, preprocessed_directory,
                       preprocessed_directory / (get_canonical_preset_name(plans_name) + ".json")});
}

void ReportFile::write_model_report(const Context& context, const Workspace& workspace,
                                    const fs::path& model_directory) {
  const std::string dataset_name = Plans::read(model_directory / "plans.json").dataset_name;
  PageContents contents{dataset_name + ": " + fs::canonical(model_directory).filename().string(),
                        model_directory,
                        model_directory / "plans.json",
                        "",
                        workspace.preprocessed_directory / dataset_name,
                        workspace.raw_directory / dataset_name};
  for (const std::string& name : list_directory(model_directory)) {
    for (const char* checkpoint_name : {kFinalCheckpoint, kLatestCheckpoint, kBestCheckpoint}) {
      if (!name.starts_with("fold_") ||
          !fs::exists(resolve_checkpoint_file(model_directory / name / checkpoint_name)))
        continue;
      const CheckpointMetadata metadata =
          CheckpointFile(model_directory / name / checkpoint_name).get_metadata();
      contents.configuration = get_json_field<std::string>(metadata.init_args, "configuration", "");
      contents.folds.emplace_back(
          model_directory / name,
          metadata.logging.empty() ? Panels() : make_history_panels(history_from_json(metadata.logging)));
      break;
    }
  }
  write_page(context, contents);
}

}  // namespace nnunet
