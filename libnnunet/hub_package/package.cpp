#include "hub_package/package.h"

#include <fmt/ranges.h>

#include <set>

#include "base/statistics.h"
#include "base/version.h"
#include "dataset/cases.h"
#include "dataset/fingerprint.h"
#include "dataset/splits.h"
#include "evaluate/selection.h"
#include "hub_package/model_card.h"
#include "image/extensions.h"
#include "model_archive/redaction.h"
#include "models/trained_model.h"
#include "outputs/output_directory.h"

namespace nnunet {
namespace {

constexpr const char* kFormatVersionOfNnUNet = "2.9.2";

fs::path get_validation_directory(const fs::path& model_directory, const std::string& fold) {
  return model_directory / ("fold_" + fold) / "validation";
}

bool has_fold(const fs::path& model_directory, const std::string& fold) {
  return fs::exists(
      resolve_checkpoint_file(model_directory / ("fold_" + fold) / ModelSelection().checkpoint));
}

// Reads the per-case counts of a fold's summary.json. Files keep only their names.
EvaluationSummary read_fold_summary(const fs::path& model_directory, const std::string& fold,
                                    const LabelScheme& labels) {
  const fs::path file = get_validation_directory(model_directory, fold) / "summary.json";
  const Json json = read_json(file);
  EvaluationSummary summary{Evaluation::from_label_scheme({}, {}, {}, labels).targets};
  with_error_context(file.string(), [&] {
    for (const Json& entry : get_json_member(json, "metric_per_case")) {
      const auto get_file_name = [&](const char* key) {
        return fs::path(get_json_field<std::string>(entry, key)).filename();
      };
      CaseMetrics& case_metrics =
          summary.cases.emplace_back(get_file_name("reference_file"), get_file_name("prediction_file"));
      for (const Target& target : summary.targets) {
        const Json& counts = get_json_member(get_json_member(entry, "metrics"), target.get_key());
        case_metrics.overlaps.push_back(
            {get_json_field<Index>(counts, "TP"), get_json_field<Index>(counts, "FP"),
             get_json_field<Index>(counts, "FN"), get_json_field<Index>(counts, "TN")});
      }
    }
  });
  return summary;
}

// The hub ranks models by the mean Dice of the labels that occur in the ground truth.
double compute_ranking_dice(const EvaluationSummary& summary) {
  std::vector<double> values;
  for (std::size_t t = 0; t < summary.targets.size(); ++t) {
    const auto has_target = [&](const CaseMetrics& metrics) {
      return metrics.overlaps[t].true_positive_count + metrics.overlaps[t].false_negative_count > 0;
    };
    if (std::ranges::any_of(summary.cases, has_target)) values.push_back(summary.compute_dice(t));
  }
  return compute_nan_mean(values);
}

// Throws unless the model can be packaged. `splits` is empty if only the fold "all" is.
void check_variant(const fs::path& directory, std::span<const Split> splits) {
  const std::string name = directory.filename();
  require(name.find("__") != name.rfind("__"), "its name is not TRAINER__PLANS__CONFIGURATION");
  require(Plans::read(directory / "plans.json")
              .get_configuration(name.substr(name.rfind("__") + 2))
              .previous_stage.empty(),
          "the hub does not take the second stage of a cascade");
  if (splits.empty()) return require(has_fold(directory, "all"), "the fold all has no final checkpoint");
  const LabelScheme labels = DatasetDescription::read(directory / "dataset.json").labels;
  for (std::size_t i = 0; i < splits.size(); ++i) {
    require(has_fold(directory, kDefaultFolds[i]), "fold {} has no final checkpoint", i);
    std::set<std::string> case_names;
    for (const CaseMetrics& metrics : read_fold_summary(directory, kDefaultFolds[i], labels).cases)
      case_names.insert(strip_image_extension(metrics.prediction_file));
    require(case_names == std::set(std::from_range, splits[i].validation),
            "the validation cases of fold {} are not those in splits_final.json", i);
  }
}

std::vector<std::string> select_variants(const Context& context, const fs::path& dataset_directory,
                                         const std::vector<std::string>& requested_variants,
                                         std::span<const Split> splits) {
  std::vector<std::string> variants;
  for (const std::string& name :
       requested_variants.empty() ? list_directory(dataset_directory) : requested_variants) {
    const fs::path directory = dataset_directory / validate_path_component(name);
    if (requested_variants.empty() && !fs::exists(directory / "plans.json")) continue;
    try {
      with_error_context(name, [&] { check_variant(directory, splits); });
      variants.push_back(name);
    } catch (const Error& error) {
      if (!requested_variants.empty()) throw;
      context.log("Skipping {}", error.what());
    }
  }
  require(!variants.empty(), "{} has no model with {}", dataset_directory.string(),
          splits.empty() ? "a trained fold all" : "five trained and validated folds");
  return variants;
}

struct VariantWriter {
  const Context& context;
  const PackageMetadata& metadata;
  const Json& dataset_json;
  fs::path source_directory, directory;

  // Returns the variant's entry of model_info.json.
  Json write(bool is_cross_validated) const {
    const std::string name = source_directory.filename(), trainer = name.substr(0, name.find("__"));
    std::vector<std::string> folds = is_cross_validated ? kDefaultFolds : std::vector<std::string>();
    if (has_fold(source_directory, "all")) folds.emplace_back("all");
    const auto declared_trainer = get_json_field<std::string>(
        get_json_field(metadata.hub, "inference_trainer", Json::object()), trainer, "");
    const TrainedModel model = TrainedModel::open(
        {.path = source_directory, .folds = folds, .trust_trainer = !declared_trainer.empty()});
    require(metadata.make_public_dataset_json(model.description.dataset) == dataset_json,
            "its dataset.json differs from that of the first variant");
    const CheckpointMetadata& source_metadata = model.first_checkpoint.get_metadata();
    const std::string inference_trainer =
        declared_trainer.empty() ? source_metadata.trainer_name : declared_trainer;
    const Graph network = model.make_network();
    for (std::size_t i = 0; i < folds.size(); ++i) {
      context.check_cancelled();
      CheckpointMetadata checkpoint_metadata{.trainer_name = inference_trainer,
                                             .mirror_axes = source_metadata.mirror_axes,
                                             .init_args = make_init_arguments(model.description, folds[i])};
      checkpoint_metadata.init_args["dataset_json"] = dataset_json;
      write_weights_checkpoint(directory / ("fold_" + folds[i]) / "checkpoint_final.safetensors", network,
                               model.load_weights(i), checkpoint_metadata);
    }
    write_json(directory / "dataset.json", dataset_json);
    write_json(directory / "plans.json", model.description.plans.json);
    if (const fs::path file = source_directory / kFingerprintFile;
        metadata.should_publish_cases() && fs::exists(file) &&
        !write_redacted_copy(file, directory / kFingerprintFile, ""))
      copy_file_atomically(file, directory / kFingerprintFile);

    const Configuration& configuration = model.description.configuration;
    Json entry{{"trainer", trainer},
               {"inference_trainer", inference_trainer == trainer ? Json() : Json(inference_trainer)},
               {"plans", name.substr(trainer.size() + 2, name.rfind("__") - trainer.size() - 2)},
               {"configuration", configuration.name},
               {"folds", folds},
               {"has_fold_all", folds.back() == "all"},
               {"cv_dice", nullptr},
               {"cv_dice_per_label", nullptr},
               {"mirroring_axes", source_metadata.mirror_axes},
               {"patch_size", get_last_axes(configuration.patch_size, network.dimension_count)},
               {"spacing", get_last_axes(configuration.spacing, network.dimension_count)},
               {"num_parameters", network.weight_count},
               {"network", configuration.architecture.class_name},
               {"batch_size", configuration.batch_size},
               {"planner", get_json_field(model.description.plans.json, "experiment_planner_used", Json())},
               {"weights_half_precision", false}};
    if (!is_cross_validated) return entry;
    const EvaluationSummary summary = write_cross_validation(model.description.dataset.labels);
    if (const double dice = compute_ranking_dice(summary); !std::isnan(dice)) entry["cv_dice"] = dice;
    for (std::size_t t = 0; t < summary.targets.size(); ++t)
      entry["cv_dice_per_label"][summary.targets[t].get_key()] = summary.compute_dice(t);
    return entry;
  }

  // Returns the summary of all folds' cases.
  EvaluationSummary write_cross_validation(const LabelScheme& labels) const {
    EvaluationSummary pooled_summary;
    for (const std::string& fold : kDefaultFolds) {
      const EvaluationSummary summary = read_fold_summary(source_directory, fold, labels);
      const fs::path validation_directory = get_validation_directory(directory, fold);
      write_summary(validation_directory, summary);
      pooled_summary.targets = summary.targets;
      pooled_summary.cases.append_range(summary.cases);
      if (!metadata.should_publish_cases()) continue;
      for (const CaseMetrics& metrics : summary.cases) {
        for (const fs::path& file :
             list_image_files(get_validation_directory(source_directory, fold) / metrics.prediction_file))
          copy_file_atomically(file, validation_directory / file.filename());
      }
    }
    write_summary(directory / get_crossval_directory_name(kDefaultFolds), pooled_summary);
    return pooled_summary;
  }

  void write_summary(const fs::path& summary_directory, const EvaluationSummary& summary) const {
    Json json = summary.to_json();
    if (!metadata.should_publish_cases())
      json = {{"mean", json["mean"]},
              {"foreground_mean", json["foreground_mean"]},
              {"num_cases", summary.cases.size()}};
    write_json(summary_directory / "summary.json", json);
  }
};

Json make_model_info(const std::string& dataset, const PackageMetadata& metadata, const Json& dataset_json,
                     std::span<const Split> splits, const Json& variants) {
  std::size_t case_count = 0;
  for (const Split& split : splits) case_count += split.validation.size();
  const std::string best_variant = std::ranges::max(
      list_json_keys(variants), {},
      [&](const std::string& name) { return get_json_field(variants[name], "cv_dice", -1.0); });
  return {{"schema_version", 1},
          {"dataset", dataset},
          {"nnunet_version", kFormatVersionOfNnUNet},
          {"file_ending", dataset_json["file_ending"]},
          {"channel_names", dataset_json["channel_names"]},
          {"labels", dataset_json["labels"]},
          {"regions_class_order", get_json_field(dataset_json, "regions_class_order", Json())},
          {"num_training_cases",
           splits.empty() ? get_json_field(dataset_json, "numTraining", Json()) : Json(case_count)},
          {"cross_validation", !splits.empty()},
          {"private_data", metadata.is_data_private()},
          {"predictions_published", !splits.empty() && metadata.should_publish_cases()},
          {"variants", variants},
          {"best_variant", best_variant},
          {"recommended_variant", get_json_field(metadata.hub, "recommended_variant", Json())},
          {"default_variant", get_json_field(metadata.hub, "recommended_variant", best_variant)},
          {kExtraKey, {{"format", kFormatVersion}, {"version", get_version()}}}};
}

std::vector<Split> read_cross_validation_splits(const fs::path& file) {
  require(fs::exists(file), "{} is missing; a cross-validated package needs the splits", file.string());
  std::vector<Split> splits = read_splits(file);
  require(splits.size() >= kDefaultFolds.size(), "{} has {} folds; expected {}", file.string(), splits.size(),
          kDefaultFolds.size());
  splits.resize(kDefaultFolds.size());
  return splits;
}

}  // namespace

void package_models(const Context& context, const Workspace& workspace, const std::string& dataset,
                    const PackageOptions& options) {
  const fs::path dataset_directory = workspace.results_directory / dataset;
  require(fs::is_directory(dataset_directory), "{} is missing; train a model first",
          dataset_directory.string());
  require(fs::weakly_canonical(options.output_directory / dataset) != fs::canonical(dataset_directory),
          "{} holds the trained models; choose another `output`", options.output_directory.string());
  const std::vector<Split> splits =
      options.is_fold_all_only
          ? std::vector<Split>()
          : read_cross_validation_splits(workspace.preprocessed_directory / dataset / "splits_final.json");
  const std::vector<std::string> variants =
      select_variants(context, dataset_directory, options.variants, splits);
  const DatasetDescription description =
      DatasetDescription::read(dataset_directory / variants[0] / "dataset.json");
  OutputDirectory output(options.output_directory, {"hub_package", options.overwrite});
  const PackageMetadata metadata =
      PackageMetadata::read(output.get_path(), dataset, description, variants, options.is_data_private);
  require(!metadata.is_data_private() || !splits.empty(),
          "the hub takes a model of private data only with its cross-validation");
  if (!metadata.should_publish_cases()) {
    for (const std::string& file : list_files_recursively(output.get_path()))
      require(!file.contains("/validation/") || file.ends_with("/summary.json"),
              "{} contains {}, and \"share_predictions\" is false; copy the two YAML files to a new "
              "directory, and package into that",
              output.get_path().string(), file);
  }
  const Json dataset_json = metadata.make_public_dataset_json(description);
  // The package is one item, so the files of an earlier one are removed.
  output.write("package", [&](const fs::path& directory) {
    Json entries;
    for (const std::string& variant : variants) {
      context.log("Packaging {}", variant);
      entries[variant] = with_error_context(variant, [&] {
        return VariantWriter{context, metadata, dataset_json, dataset_directory / variant,
                             directory / dataset / variant}
            .write(!splits.empty());
      });
    }
    if (!splits.empty() && metadata.should_publish_cases())
      write_splits(directory / dataset / "splits_final.json", splits);
    const Json model_info = make_model_info(dataset, metadata, dataset_json, splits, entries);
    write_json(directory / "model_info.json", model_info);
    write_file(directory / "README.md", make_model_card(metadata, description, model_info));
  });
  context.log("Wrote {}", options.output_directory.string());
}

}  // namespace nnunet
