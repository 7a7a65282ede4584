// Collects the files of trained models, redacts them and writes them to a zip.
#include <set>

#include "dataset/cases.h"
#include "dataset/splits.h"
#include "evaluate/postprocess.h"
#include "formats/zip.h"
#include "image/extensions.h"
#include "model_archive/checkpoint_files.h"
#include "model_archive/model_archive.h"
#include "model_archive/redaction.h"
#include "outputs/output_directory.h"
#include "planning/plans.h"

namespace nnunet {
namespace {

class ArchiveBuilder {
 public:
  explicit ArchiveBuilder(const ExportOptions& options) : options_(options) {}

  void add_model(const fs::path& model_directory) {
    for (const char* name : {"plans.json", "dataset.json"}) add_file(model_directory / name, true);
    for (const char* name : {"dataset_fingerprint.json", kDefaultPostprocessingFile})
      add_file(model_directory / name, false);
    for (const std::string& fold : options_.folds) {
      const fs::path fold_directory = model_directory / ("fold_" + parse_fold_name(fold));
      for (const std::string& checkpoint : options_.checkpoints)
        checkpoint_files_.insert(
            add_file(resolve_checkpoint_file(fold_directory / validate_path_component(checkpoint)), true));
      for (const char* name : {"debug.json", "recipe.json", "progress.png"})
        add_file(fold_directory / name, false);
      add_results(fold_directory / "validation");
    }
    add_results(model_directory / get_crossval_directory_name(options_.folds));
  }

  void add_results(const fs::path& directory) {
    if (!fs::is_directory(directory)) return;
    for (const std::string& name : list_directory(directory)) {
      const bool is_record = name == "summary.json" || name == "plans.json" ||
                             name == "postprocessing.json" || name == "postprocessing.pkl";
      // Other JSON files and tables, such as an evaluation's, are excluded because they may contain paths.
      const bool is_mask = !get_image_extension(name).empty();
      if (is_record || (options_.should_include_predictions && name == "dataset.json"))
        add_file(directory / name, false);
      if (!is_mask || !options_.should_include_predictions) continue;
      for (const fs::path& file : list_image_files(directory / name)) add_file(file, false);
      add_file(directory / (strip_image_extension(name) + ".json"),
               false);  // the sidecar with a TIFF's spacing
    }
  }

  fs::path add_file(const fs::path& file, bool is_required) {
    require(fs::is_regular_file(file) || !is_required,
            "{} is missing; choose other folds with `folds`, or other checkpoints with `checkpoint`",
            file.string());
    if (fs::is_regular_file(file)) files_.insert(file);
    return file;
  }

  void write_archive(const fs::path& results_directory, const std::string& dataset) const {
    OutputFile output(options_.output_file,
                      {"export_model_to_zip", options_.overwrite, {files_.begin(), files_.end()}});
    output.write([&](const fs::path& staged_file) {
      const ScratchDirectory scratch_directory(staged_file.parent_path());
      ZipWriter archive(staged_file, /*should_compress=*/false);
      for (const fs::path& file : files_) {
        const fs::path name = file.lexically_relative(results_directory),
                       redacted_file = scratch_directory.get_path() / name;
        const bool is_redacted =
            checkpoint_files_.contains(file)
                ? write_redacted_checkpoint(file, redacted_file)
                : write_redacted_copy(file, redacted_file, dataset, options_.should_include_predictions);
        archive.add_file(name.string(), is_redacted ? redacted_file : file);
      }
      archive.commit();
    });
  }

 private:
  const ExportOptions& options_;
  std::set<fs::path> files_, checkpoint_files_;
};

// True if `name`, of the form ensemble___FIRST___SECOND___FOLDS, names two of `models`.
bool is_ensemble_of_models(const std::string& name, const std::vector<std::string>& models) {
  return std::ranges::count_if(
             models, [&](const std::string& model) { return name.contains("___" + model + "___"); }) == 2;
}

}  // namespace

void export_models(const Context& context, const Workspace& workspace, const std::string& dataset,
                   const ExportOptions& options) {
  const fs::path dataset_directory = workspace.results_directory / dataset;
  check_file_extension(options.output_file, ".zip");
  ArchiveBuilder builder(options);
  std::vector<std::string> models;
  for (const std::string& configuration :
       options.configurations.empty() ? kStandardConfigurations : options.configurations) {
    const ModelName model{configuration, options.trainer, options.plans};
    if ((options.should_skip_missing || options.configurations.empty()) &&
        !fs::exists(dataset_directory / model.get_directory_name()))
      continue;
    builder.add_model(workspace.find_model_directory(dataset, model));
    models.push_back(model.get_directory_name());
    context.log("Exporting {}", model.get_directory_name());
  }
  require(!models.empty(),
          "{} contains no model with the trainer {}, the plans {} and a requested configuration",
          dataset_directory.string(), options.trainer, options.plans);
  for (const std::string& name : fs::exists(dataset_directory / "ensembles")
                                     ? list_directory(dataset_directory / "ensembles")
                                     : std::vector<std::string>()) {
    if (is_ensemble_of_models(name, models)) builder.add_results(dataset_directory / "ensembles" / name);
  }
  for (const char* name : {"inference_information.json", "inference_instructions.txt"})
    builder.add_file(dataset_directory / name, false);
  builder.write_archive(workspace.results_directory, dataset);
}

}  // namespace nnunet
