#include "training/fold_data.h"

#include <numeric>
#include <ranges>
#include <set>

#include "base/text.h"

namespace nnunet {
namespace {

// Returns the path of the splits file, updated to cover all cases unless the user wrote it. Stratified and
// grouped splits use separate files, so that they neither change nor depend on splits_final.json.
fs::path update_splits_file(const Context& context, const fs::path& preprocessed_directory,
                            const ClassVoxelCounts& class_voxel_counts, const SplitSettings& settings) {
  const std::vector<std::string> case_names(std::from_range, std::views::keys(class_voxel_counts));
  if (!settings.stratify && settings.group_by.empty()) {
    update_generated_splits(context, preprocessed_directory / "splits_final.json", case_names);
    return preprocessed_directory / "splits_final.json";
  }
  fs::path splits_file =
      preprocessed_directory /
      fmt::format("splits_{}{}.json", settings.stratify ? "stratified" : "grouped",
                  settings.group_by.empty() ? "" : "_" + compute_digest(settings.group_by));
  update_generated_splits(context, splits_file, case_names,
                          [&](const std::vector<std::string>& cases, std::span<const Split> existing_splits) {
                            ClassVoxelCounts subset_counts;
                            for (const std::string& case_name : cases) {
                              if (class_voxel_counts.contains(case_name))
                                subset_counts[case_name] = class_voxel_counts.at(case_name);
                            }
                            return make_balanced_splits(subset_counts, settings, existing_splits);
                          });
  return splits_file;
}

// Keeps `fraction` of `cases`. The permutation does not depend on the recipe's seed, so a smaller fraction is
// always a subset of a larger one.
void subsample_cases(std::vector<std::string>& cases, double fraction) {
  const auto keep_count = static_cast<Index>(std::ceil(fraction * static_cast<double>(cases.size()) - 1e-9));
  const std::vector<Index> permutation = compute_numpy_permutation(1, std::ssize(cases));
  std::vector<std::string> kept_cases;
  for (std::size_t i = 0; i < cases.size(); ++i) {
    if (permutation[i] < keep_count) kept_cases.push_back(cases[i]);
  }
  cases = kept_cases;
}

std::vector<double> compute_case_weights(const ClassVoxelCounts& class_voxel_counts,
                                         std::span<const std::string> cases, const DataSettings& settings) {
  if (settings.weights.empty() && !settings.use_class_sampling) return {};
  std::vector<double> weights = settings.use_class_sampling
                                    ? compute_class_sampling_weights(class_voxel_counts, cases)
                                    : std::vector<double>(cases.size(), 1);
  for (const auto& [case_name, weight] : settings.weights)
    require(class_voxel_counts.contains(case_name), "data.weights: there is no case {:?}", case_name);
  for (std::size_t i = 0; i < cases.size(); ++i)
    weights[i] *= settings.weights.contains(cases[i]) ? settings.weights.at(cases[i]) : 1;
  require(std::ranges::max(weights) > 0,
          "data.weights: all {} training cases have weight 0; at least one weight must be positive",
          cases.size());
  return weights;
}

}  // namespace

FoldCases FoldCases::select_cases(const Context& context, const fs::path& preprocessed_directory,
                                  const ModelDescription& model, const Recipe& recipe,
                                  const std::string& fold, const fs::path& previous_stage_directory) {
  FoldCases cases{.store = CaseStore(preprocessed_directory / model.configuration.data_identifier),
                  .previous_stage_directory = previous_stage_directory};
  cases.store.check_settings(compute_settings_digest(model.plans, model.configuration, model.dataset.labels));
  cases.class_voxel_counts = count_class_voxels(context, cases.store, model.dataset.labels);
  cases.split = get_fold_split(context,
                               fold == "all" ? fs::path()
                                             : update_splits_file(context, preprocessed_directory,
                                                                  cases.class_voxel_counts, recipe.splits),
                               cases.store.list_case_names(), fold);
  subsample_cases(cases.split.train, recipe.data.fraction);
  cases.sampling_weights = compute_case_weights(cases.class_voxel_counts, cases.split.train, recipe.data);
  std::set<std::string> cases_without_mask(cases.split.train.begin(), cases.split.train.end());
  cases_without_mask.insert(cases.split.validation.begin(), cases.split.validation.end());
  std::erase_if(cases_without_mask, [&](const std::string& case_name) {
    return previous_stage_directory.empty() || fs::exists(previous_stage_directory / (case_name + ".b2nd")) ||
           fs::exists(previous_stage_directory / (case_name + ".npz"));
  });
  fail_if_any(std::vector(cases_without_mask.begin(), cases_without_mask.end()),
              fmt::format("train all folds of {} first; {} has no predicted mask for these cases",
                          model.configuration.previous_stage, previous_stage_directory.string()));
  return cases;
}

Index FoldCases::estimate_sampling_bytes() const {
  // A location takes 32 bytes in a case's properties file and 12 in memory.
  Index file_bytes = 0;
  for (const std::vector<std::string>* case_names : {&split.train, &split.validation}) {
    for (const std::string& case_name : *case_names)
      file_bytes += static_cast<Index>(fs::file_size(store.get_properties_file(case_name)));
  }
  const auto sampling_store = store.open_sampling_store();
  return std::max(file_bytes / 32, sampling_store ? sampling_store->get_location_count() : 0) * 12;
}

DataLoaders::DataLoaders(const Context& context, const ModelDescription& model, const Recipe& recipe,
                         const FoldCases* cases, const FoldLoaderOptions& options,
                         const TrainingPosition& position)
    : context_(context),
      recipe_(recipe),
      options_(options),
      label_count_(model.dataset.labels.label_count),
      batch_config_(make_training_batch_config(model, recipe, options.mirror_axes, *context.communicator)),
      validation_config_(make_validation_batch_config(model, recipe, *context.communicator)) {
  if (cases != nullptr) {
    const auto make_case_set = [&](const std::vector<std::string>& case_names, Index cache_sixths) {
      return std::make_unique<TrainingSet>(cases->store, case_names, model.dataset.get_channel_count(),
                                           model.dataset.labels, cases->previous_stage_directory,
                                           recipe.data.cache ? options.cache_bytes / 6 * cache_sixths : 0);
    };
    training_set_ = make_case_set(cases->split.train, 5);
    validation_set_ = make_case_set(cases->split.validation, 1);
    std::partial_sum(cases->sampling_weights.begin(), cases->sampling_weights.end(),
                     std::back_inserter(batch_config_.cumulative_case_weights));
  }
  set_patch_size(model.configuration.patch_size, position);
}

void DataLoaders::release_loaders() {
  training_loader_.reset();
  validation_loader_.reset();
}

void DataLoaders::set_patch_size(const Shape& patch_size, const TrainingPosition& position) {
  release_loaders();
  batch_config_.patch_config.patch_size = validation_config_.patch_config.patch_size = patch_size;
  if (!training_set_) {
    training_loader_ = make_dummy_loader(batch_config_, label_count_, options_.device);
    validation_loader_ = make_dummy_loader(batch_config_, label_count_, options_.device);
    return;
  }
  const double gpu_memory_fraction = recipe_.data.cache ? 0.5 : 0;
  training_loader_ = make_loader(context_, *training_set_, batch_config_,
                                 {Index{position.epoch} * recipe_.iterations + position.iteration,
                                  options_.worker_count, options_.device, gpu_memory_fraction});
  validation_loader_ = make_loader(
      context_, *validation_set_, validation_config_,
      {std::ranges::count_if(position.history, &EpochResult::is_validated) * recipe_.val_iterations,
       options_.worker_count, options_.device, gpu_memory_fraction / 4});
}

}  // namespace nnunet
