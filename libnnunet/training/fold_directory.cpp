#include "training/fold_directory.h"

#include <fmt/chrono.h>
#include <fmt/ranges.h>
#include <set>

#include "platform/system.h"

#include "dataset/fingerprint.h"
#include "dataset/identity.h"
#include "evaluate/postprocess.h"
#include "outputs/output_directory.h"
#include "planning/shareable.h"

namespace nnunet {
namespace {

std::vector<fs::path> list_checkpoint_paths(const fs::path& directory) {
  std::vector<fs::path> paths;
  for (const char* name : {kFinalCheckpoint, kLatestCheckpoint, kBestCheckpoint})
    paths.insert(paths.end(), {directory / name, get_other_format_path(directory / name)});
  return paths;
}

// Lists the cases that a fold trained on and did not validate on. A hidden file, so that it is not exported.
constexpr const char* kTrainingCasesFile = ".training_cases.json";

// Returns the settings that must stay unchanged for a checkpoint's weights to predict correctly.
Json get_compatibility_key(const ModelDescription& model) {
  const Configuration& configuration = model.configuration;
  const ResamplingRule& logit_resampling = configuration.logit_resampling;
  return {{"labelling", describe_labels(model.dataset.labels)},
          {"list of channels", model.dataset.channel_names},
          {"preprocessing", compute_settings_digest(model.plans, configuration, model.dataset.labels)},
          {"network",
           {configuration.patch_size, to_json(configuration.architecture), configuration.previous_stage}},
          {"resampling of logits",
           {logit_resampling.is_enabled, logit_resampling.order, logit_resampling.order_z}}};
}

std::set<std::string> read_training_cases(const fs::path& fold_directory) {
  const fs::path file = fold_directory / kTrainingCasesFile;
  return fs::exists(file) ? read_json(file).get<std::set<std::string>>() : std::set<std::string>();
}

}  // namespace

bool contains_checkpoint_files(const fs::path& directory) {
  return fs::is_directory(directory) &&
         std::ranges::any_of(list_files_recursively(directory), is_checkpoint_file);
}

FoldDirectory::FoldDirectory(fs::path path, bool is_writer) : path_(std::move(path)) {
  if (!is_writer) return;
  lock_.emplace(path_, "another process is training or validating this fold");
  // Remove the temporary checkpoint files that a killed run left behind.
  for (const fs::directory_entry& entry : fs::directory_iterator(path_)) {
    const std::string name = entry.path().filename().string();
    if (name.starts_with('.') && name.find(".checkpoint_") == 9) fs::remove(entry);
  }
}

bool FoldDirectory::has_checkpoints() const {
  return std::ranges::any_of(list_checkpoint_paths(path_),
                             [](const fs::path& file) { return fs::exists(file); });
}

std::optional<CheckpointFile> FoldDirectory::find_newest_checkpoint(const Context& context,
                                                                    const ModelDescription& model) const {
  std::optional<CheckpointFile> newest_checkpoint;
  const auto get_progress = [](const CheckpointFile& file) {
    return std::pair(file.get_metadata().epoch, get_json_field(file.get_metadata().extras, "iteration", 0));
  };
  for (const fs::path& checkpoint_path : list_checkpoint_paths(path_)) {
    if (!fs::exists(checkpoint_path)) continue;
    try {
      CheckpointFile file(checkpoint_path);
      if (newest_checkpoint && get_progress(file) <= get_progress(*newest_checkpoint)) continue;
      file.read_weights(model.make_network(file.has_batch_norm()));
      newest_checkpoint = std::move(file);
    } catch (const Error& error) {
      context.log("Skipping {}", error.what());
    }
  }
  require(newest_checkpoint || !has_checkpoints(),
          "no checkpoint in {} can be resumed; pass `overwrite` to restart training", path_.string());
  return newest_checkpoint;
}

bool FoldDirectory::is_model_trained(bool should_discard) const {
  const fs::path model_directory = path_.parent_path();
  return fs::exists(model_directory / "plans.json") && fs::exists(model_directory / "dataset.json") &&
         std::ranges::any_of(list_directory(model_directory), [&](const std::string& name) {
           return !(should_discard && name == path_.filename()) &&
                  contains_checkpoint_files(model_directory / name);
         });
}

void FoldDirectory::check_model_compatibility(const ModelDescription& model,
                                              const std::optional<Architecture>& recipe_architecture,
                                              bool should_discard) {
  if (!lock_) return;
  const fs::path model_directory = path_.parent_path();
  const Json current_key = get_compatibility_key(model);
  if (is_model_trained(should_discard)) {
    const Plans plans = Plans::read(model_directory / "plans.json");
    const Json trained_key =
        get_compatibility_key({plans, DatasetDescription::read(model_directory / "dataset.json"),
                               plans.get_configuration(model.configuration.name, recipe_architecture)});
    for (const std::string& setting_name : list_json_keys(trained_key)) {
      require(trained_key[setting_name] == current_key[setting_name],
              "{} contains checkpoints whose {} differs from the current plans and dataset.json; restore "
              "those files, move the model directory, or give the new plans another name",
              model_directory.string(), setting_name);
    }
  }
  model_lock_.emplace(model_directory, "another fold is training with other plans or labels",
                      LockScope{.resource = "plans", .group = current_key.dump()});
}

void FoldDirectory::check_split_leakage(const Split& split) const {
  const std::set<std::string> training_cases = read_training_cases(path_);
  std::vector<std::string> leaked_cases;
  std::ranges::copy_if(split.validation, std::back_inserter(leaked_cases),
                       [&](const std::string& name) { return training_cases.contains(name); });
  fail_if_any(leaked_cases,
              fmt::format("the splits have changed since {} was trained, so it would be validated on "
                          "these training cases; restore the splits",
                          path_.string()));
}

void FoldDirectory::initialize_run(const ModelDescription& model, const fs::path& fingerprint_file,
                                   const Split* split, bool should_discard) const {
  const fs::path model_directory = path_.parent_path();
  if (split != nullptr) {
    std::set<std::string> training_cases =
        should_discard || !has_checkpoints() ? std::set<std::string>() : read_training_cases(path_);
    training_cases.insert_range(split->train);
    for (const std::string& name : split->validation) training_cases.erase(name);
    write_json(path_ / kTrainingCasesFile, training_cases);
  }
  if (should_discard) {
    fs::remove(model_directory / kDefaultPostprocessingFile);
    for (const fs::path& file : list_checkpoint_paths(path_)) fs::remove(file);
    for (const std::string& name : list_directory(path_)) {
      if (name.starts_with("checkpoint_epoch_") || name == "validation" || name == "tensorboard")
        fs::remove_all(path_ / name);
    }
  }
  if (is_model_trained(should_discard)) return;
  write_json(model_directory / "plans.json", model.plans.json);
  write_json(model_directory / "dataset.json", make_shareable_dataset_json(model.dataset.json));
  if (fs::exists(fingerprint_file))
    copy_file_atomically(fingerprint_file, model_directory / kFingerprintFile);
}

Context FoldDirectory::attach_log_file(Context context) {
  if (!lock_) return context;
  log_stream_.open(path_ / fmt::format("training_log_{:%Y_%m_%d_%H_%M_%S}.txt", get_local_time()),
                   std::ios::app);
  context.on_log = [this, previous_on_log = context.on_log](std::string_view line) {
    const std::string timestamped_line = fmt::format("{:%Y-%m-%d %H:%M:%S}: {}", get_local_time(), line);
    const std::scoped_lock lock(log_mutex_);
    log_stream_ << timestamped_line << '\n' << std::flush;
    if (previous_on_log) previous_on_log(timestamped_line);
  };
  return context;
}

TrainingPosition read_training_position(const CheckpointMetadata& metadata) {
  return {metadata.epoch,
          get_json_field(metadata.extras, "iteration", 0),
          get_json_field(metadata.extras, "loss_sum", 0.0),
          get_json_field(metadata.extras, "seconds", 0.0),
          history_from_json(metadata.logging),
          get_json_field(metadata.extras, "stage", 0),
          get_json_field(metadata.extras, "stage_first_epoch", 0)};
}

void store_training_position(const TrainingPosition& position, CheckpointMetadata& metadata) {
  metadata.epoch = position.epoch;
  for (const EpochResult& epoch : position.get_stage_history()) {
    if (epoch.ema_dice > metadata.best_ema.value_or(-1)) metadata.best_ema = epoch.ema_dice;
  }
  metadata.extras["seconds"] = position.elapsed_seconds;
  metadata.logging = history_to_json(position.history);
  metadata.extras["iteration"] = position.iteration;
  metadata.extras["stage"] = position.stage;
  metadata.extras["stage_first_epoch"] = position.stage_first_epoch;
  metadata.extras["loss_sum"] = position.loss_sum;
}

}  // namespace nnunet
