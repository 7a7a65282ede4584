#include "evaluate/selection.h"

#include <fmt/ranges.h>

#include <set>

#include "dataset/cases.h"
#include "dataset/splits.h"
#include "evaluate/ensemble.h"
#include "evaluate/postprocess.h"
#include "evaluate/result_files.h"
#include "formats/hash.h"
#include "planning/plans.h"

namespace nnunet {
namespace {

constexpr const char* kProducer = "cross_validation";

std::string join_fold_names(std::span<const std::string> folds) {
  std::vector<std::string> validated_folds(folds.size());
  std::ranges::transform(folds, validated_folds.begin(), parse_fold_name);
  return fmt::format("{}", fmt::join(validated_folds, "_"));
}

std::vector<fs::path> list_validation_directories(const fs::path& model_directory,
                                                  std::span<const std::string> folds) {
  std::vector<fs::path> directories;
  for (const std::string& fold : folds) {
    directories.push_back(model_directory / ("fold_" + parse_fold_name(fold)) / "validation");
    require(fs::exists(directories.back() / "summary.json"),
            "fold {} of {} has not been trained and validated; do that, or choose other folds with `folds`",
            fold, model_directory.string());
  }
  return directories;
}

// Evaluates the masks in `staging_directory`, which must also contain dataset.json and plans.json, and
// commits all its files to `output`.
EvaluationSummary evaluate_and_commit(const Context& context, const Workspace& workspace,
                                      const std::string& dataset, const fs::path& staging_directory,
                                      OutputDirectory& output, const std::string& source_hash = "") {
  EvaluationSummary summary = evaluate_predictions(
      context, make_dataset_evaluation(workspace, dataset, staging_directory, staging_directory));
  write_staged_summary(summary, staging_directory, output.get_path());
  output.commit("", staging_directory, source_hash);
  return summary;
}

// Returns one SHA-256 over all .npz files of `members`. A file is read only if validation did not record its
// hash in the output record.
std::string hash_probabilities(std::span<const EnsembleMember> members) {
  Sha256 hash;
  for (const EnsembleMember& member : members) {
    for (const fs::path& directory : member.probability_directories) {
      const OutputRecord record(directory);
      for (const std::string& name : list_directory(directory)) {
        if (!name.ends_with(".npz")) continue;
        const std::optional<OutputEntry> entry = record.find_last_entry(name);
        hash.update(name + (entry ? entry->sha256 : compute_file_sha256(directory / name)));
      }
    }
  }
  return hash.finish();
}

std::string quote_shell_argument(const std::string& argument) {
  const auto is_safe_character = [](unsigned char character) {
    return std::isalnum(character) != 0 || std::string_view("_-./").contains(static_cast<char>(character));
  };
  if (std::ranges::all_of(argument, is_safe_character)) return argument;
  std::string result = "'";
  for (const char character : argument) result += character == '\'' ? "'\\''" : std::string(1, character);
  return result + "'";
}

struct Candidate {
  std::string name;
  std::vector<ModelName> members;
  fs::path directory;
  double dice;
};

Json models_to_json(std::span<const ModelName> models, const char* plans_key) {
  Json entries = Json::array();
  for (const ModelName& model : models)
    entries.push_back(
        {{"configuration", model.configuration}, {"trainer", model.trainer}, {plans_key, model.plans}});
  return entries;
}

std::string format_inference_instructions(const Candidate& best_candidate, const std::string& dataset,
                                          std::span<const std::string> folds) {
  const bool is_ensemble = best_candidate.members.size() > 1;
  std::string text;
  for (std::size_t i = 0; i < best_candidate.members.size(); ++i) {
    const ModelName& model = best_candidate.members[i];
    text += fmt::format("nnunet_predict -d {} -i INPUT_FOLDER -o OUTPUT_FOLDER{} -f {} -tr {} -c {} -p {}\n",
                        quote_shell_argument(dataset),
                        is_ensemble ? fmt::format("_MODEL_{} --save_probabilities", i + 1) : "",
                        fmt::join(folds, " "), quote_shell_argument(model.trainer),
                        quote_shell_argument(model.configuration), quote_shell_argument(model.plans));
  }
  if (is_ensemble)
    text += "nnunet_ensemble -i OUTPUT_FOLDER_MODEL_1 OUTPUT_FOLDER_MODEL_2 -o OUTPUT_FOLDER\n";
  return text +
         fmt::format(
             "nnunet_apply_postprocessing -i OUTPUT_FOLDER -o OUTPUT_FOLDER_PP -pp_pkl_file {}\n",
             quote_shell_argument(fs::absolute(best_candidate.directory / "postprocessing.pkl").string()));
}

std::vector<ModelName> find_trained_models(const Context& context, const Workspace& workspace,
                                           const std::string& dataset, const SelectionOptions& options) {
  std::vector<ModelName> models;
  for (const std::string& trainer : options.trainers) {
    for (const std::string& configuration :
         options.configurations.empty() ? kStandardConfigurations : options.configurations) {
      for (const std::string& plans : options.plans) {
        const ModelName model{configuration, get_canonical_preset_name(trainer),
                              get_canonical_preset_name(plans)};
        if (fs::exists(workspace.results_directory / dataset / model.get_directory_name())) {
          models.push_back(model);
        } else if (!options.configurations.empty()) {
          context.log("{} has not been trained; skipping it", model.get_directory_name());
        }
      }
    }
  }
  require(!models.empty(), "{} contains no trained model with the requested trainers {} and plans {}{}",
          (workspace.results_directory / dataset).string(), options.trainers, options.plans,
          options.configurations.empty() ? std::string()
                                         : fmt::format(" for the configurations {}", options.configurations));
  return models;
}

Candidate evaluate_ensemble_pair(const Context& context, const Workspace& workspace,
                                 const std::string& dataset, const std::vector<ModelName>& model_pair,
                                 const SelectionOptions& options) {
  const std::string name = fmt::format("ensemble___{}___{}___{}", model_pair[0].get_directory_name(),
                                       model_pair[1].get_directory_name(), join_fold_names(options.folds));
  const fs::path ensemble_directory = workspace.results_directory / dataset / "ensembles" / name;
  std::vector<EnsembleMember> members;
  for (const ModelName& model : model_pair) {
    const fs::path model_directory = workspace.find_model_directory(dataset, model);
    members.push_back({model_directory, list_validation_directories(model_directory, options.folds)});
  }
  OutputDirectory output(ensemble_directory, {kProducer, options.overwrite});
  adopt_unrecorded_results(output.get_record(), ensemble_directory, kProducer);
  const std::string source_hash = hash_probabilities(members);
  if (const auto entry = output.get_record().find_entry("summary.json");
      options.should_reuse_ensembles && entry && entry->source == source_hash)
    return {name, model_pair, ensemble_directory,
            evaluate_predictions(
                context, make_dataset_evaluation(workspace, dataset, ensemble_directory, ensemble_directory))
                .compute_mean_dice()};
  const ScratchDirectory staging_directory(ensemble_directory);
  with_error_context("ensembling (pass `disable_ensembling` to skip it)",
                     [&] { ensemble_predictions(context, members, staging_directory.get_path(), false); });
  return {name, model_pair, ensemble_directory,
          evaluate_and_commit(context, workspace, dataset, staging_directory.get_path(), output, source_hash)
              .compute_mean_dice()};
}

}  // namespace

Evaluation make_dataset_evaluation(const Workspace& workspace, const std::string& dataset,
                                   const fs::path& model_directory, const fs::path& mask_directory) {
  const fs::path truth_directory = workspace.preprocessed_directory / dataset / "gt_segmentations";
  return Evaluation::from_label_scheme(
      fs::exists(truth_directory) ? truth_directory : workspace.raw_directory / dataset / "labelsTr",
      mask_directory, Plans::read(model_directory / "plans.json").reader,
      DatasetDescription::read(model_directory / "dataset.json").labels);
}

std::string get_crossval_directory_name(std::span<const std::string> folds) {
  return "crossval_results_folds_" + join_fold_names(folds);
}

EvaluationSummary accumulate_crossval_results(const Context& context, const Workspace& workspace,
                                              const std::string& dataset, const ModelName& model,
                                              std::span<const std::string> folds,
                                              const fs::path& output_directory, bool overwrite) {
  const fs::path model_directory = workspace.find_model_directory(dataset, model),
                 result_directory = output_directory.empty()
                                        ? model_directory / get_crossval_directory_name(folds)
                                        : output_directory;
  if (!output_directory.empty()) check_directory_name(output_directory);
  std::set<std::string> case_names;
  std::vector<fs::path> files{model_directory / "dataset.json", model_directory / "plans.json"};
  for (const fs::path& validation_directory : list_validation_directories(model_directory, folds)) {
    for (const auto& [name, file] : find_masks(validation_directory)) {
      require(case_names.insert(name).second, "more than one fold of {} predicts {}",
              model_directory.string(), name);
      files.push_back(file);
      if (const fs::path spacing_file = validation_directory / (name + ".json"); fs::exists(spacing_file))
        files.push_back(spacing_file);
    }
  }
  OutputDirectory directory(result_directory, {kProducer, overwrite, files});
  if (output_directory.empty()) adopt_unrecorded_results(directory.get_record(), result_directory, kProducer);
  const ScratchDirectory staging_directory(result_directory);
  for (const fs::path& file : files)
    copy_file_atomically(file, staging_directory.get_path() / file.filename());
  return evaluate_and_commit(context, workspace, dataset, staging_directory.get_path(), directory);
}

void find_best_configuration(const Context& context, const Workspace& workspace, const std::string& dataset,
                             const SelectionOptions& options) {
  const std::vector<ModelName> models = find_trained_models(context, workspace, dataset, options);
  const std::vector<std::string> files{"inference_information.json", "inference_instructions.txt"};
  OutputDirectory output(workspace.results_directory / dataset, {kProducer, options.overwrite},
                         OutputDirectory::get_file_scope(files[0]));
  // Version 0.1.0 and nnU-Net write no output record. If their inference_information.json exists, register
  // `files` in the record, so that they can be replaced.
  if (const fs::path existing_file = output.get_path() / files[0];
      fs::exists(existing_file) && !output.get_record().has_history(files[0])) {
    for (const std::string& file : files)
      output.get_record().import_legacy_entry({.file = file, .producer = kProducer},
                                              fs::last_write_time(existing_file));
  }
  output.check_writable(files);

  std::vector<Candidate> candidates;
  candidates.reserve(models.size() * models.size());
  for (const ModelName& model : models) {
    candidates.push_back(
        {model.get_directory_name(),
         {model},
         workspace.find_model_directory(dataset, model) / get_crossval_directory_name(options.folds),
         accumulate_crossval_results(context, workspace, dataset, model, options.folds, {}, options.overwrite)
             .compute_mean_dice()});
  }
  for (std::size_t i = 0; i < models.size() && !options.disable_ensembling; ++i) {
    for (std::size_t j = i + 1; j < models.size(); ++j)
      candidates.push_back(
          evaluate_ensemble_pair(context, workspace, dataset, {models[i], models[j]}, options));
  }
  Json results, folds;
  for (const Candidate& candidate : candidates) {
    results[candidate.name] = candidate.dice;
    context.log("{}: {:.4f}", candidate.name, candidate.dice);
  }
  for (const std::string& fold : options.folds)
    folds.push_back(fold == "all" ? Json(fold) : Json(std::stoi(fold)));

  // Single models precede ensembles in `candidates`, so a tie selects the cheaper single model.
  const Candidate& best_candidate = *std::ranges::max_element(candidates, {}, &Candidate::dice);
  context.log("Best: {}", best_candidate.name);
  const double postprocessed_dice =
      determine_postprocessing(
          context,
          make_dataset_evaluation(workspace, dataset, best_candidate.directory, best_candidate.directory),
          true, options.overwrite)
          .compute_mean_dice();
  const ScratchDirectory staging_directory(output.get_path());
  write_json(staging_directory.get_path() / files[0],
             {{"folds", folds},
              {"dataset_name_or_id", dataset},
              {"considered_models", models_to_json(models, "plans")},
              {"ensembling_allowed", !options.disable_ensembling},
              {"all_results", results},
              {"best_model_or_ensemble",
               {{"result_on_crossval_pre_pp", best_candidate.dice},
                {"result_on_crossval_post_pp", postprocessed_dice},
                {"postprocessing_file", (best_candidate.directory / "postprocessing.pkl").string()},
                {"some_plans_file", (best_candidate.directory / "plans.json").string()},
                {"selected_model_or_models", models_to_json(best_candidate.members, "plans_identifier")}}}});
  const std::string instructions = format_inference_instructions(best_candidate, dataset, options.folds);
  write_file(staging_directory.get_path() / files[1], instructions);
  output.commit("", staging_directory.get_path());
  context.log("To predict with it:\n{}", instructions);
}

}  // namespace nnunet
