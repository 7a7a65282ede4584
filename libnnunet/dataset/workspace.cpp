#include "dataset/workspace.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <set>

#include "base/text.h"

namespace nnunet {
namespace {

std::vector<std::string> list_all_datasets(const Workspace& workspace) {
  std::set<std::string> names;
  for (const fs::path& root :
       {workspace.raw_directory, workspace.preprocessed_directory, workspace.results_directory}) {
    if (!fs::is_directory(root)) continue;
    for (const std::string& name : list_directory(root)) {
      if (name.starts_with("Dataset") && fs::is_directory(root / name)) names.insert(name);
    }
  }
  return {names.begin(), names.end()};
}

}  // namespace

Workspace Workspace::from_environment(const Context& context) {
  const auto get_root_directory = [&](const char* variable) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return fs::path(value);
    fs::path default_directory = fs::current_path() / variable;
    context.log("{} is not set; using {}", variable, default_directory.string());
    return default_directory;
  };
  return {get_root_directory("nnUNet_raw"), get_root_directory("nnUNet_preprocessed"),
          get_root_directory("nnUNet_results")};
}

std::optional<int> parse_dataset_id(std::string_view name) {
  for (const std::string_view prefix : {"Dataset", "Task"}) {
    if (name.starts_with(prefix)) return parse_integer(name.substr(0, name.find('_')).substr(prefix.size()));
  }
  return parse_integer(name);
}

std::vector<std::string> Workspace::find_datasets_by_id(int id) const {
  auto names = list_all_datasets(*this);
  std::erase_if(names, [&](const std::string& name) { return parse_dataset_id(name) != id; });
  return names;
}

std::string Workspace::resolve_dataset_name(const std::string& name_or_id) const {
  const auto all_names = list_all_datasets(*this);
  if (std::ranges::contains(all_names, name_or_id)) return name_or_id;
  const auto id = name_or_id.starts_with("Dataset") ? std::nullopt : parse_dataset_id(name_or_id);
  const auto matching_names = id ? find_datasets_by_id(*id) : std::vector<std::string>();
  require(matching_names.size() < 2, "several datasets have the ID {}: {}", name_or_id,
          fmt::join(matching_names, ", "));
  if (matching_names.empty()) {
    fail(
        "there is no dataset {} in {}, {} or {} (see nnUNet_raw, nnUNet_preprocessed and nnUNet_results); {}",
        name_or_id, raw_directory.string(), preprocessed_directory.string(), results_directory.string(),
        format_suggestion(name_or_id, all_names));
  }
  return matching_names[0];
}

fs::path Workspace::find_model_directory(const std::string& dataset, const ModelName& model) const {
  fs::path model_directory = results_directory / dataset / model.get_directory_name();
  if (fs::is_directory(model_directory)) return model_directory;
  const auto existing_models = fs::is_directory(results_directory / dataset)
                                   ? list_directory(results_directory / dataset)
                                   : std::vector<std::string>();
  fail("there is no model {}; {}", model_directory.string(),
       format_suggestion(model.get_directory_name(), existing_models));
}

std::string get_canonical_preset_name(const std::string& name_or_file) {
  const std::string name = is_yaml_file(name_or_file) ? fs::path(name_or_file).stem().string() : name_or_file;
  const std::map<std::string, std::string> v1_to_v2_names{
      {"nnUNetTrainerV2", "nnUNetTrainer"},
      {"nnUNetTrainerV2_5epochs", "nnUNetTrainerBenchmark_5epochs"},
      {"nnUNetTrainerV2_5epochs_dummyLoad", "nnUNetTrainerBenchmark_5epochs_noDataLoading"},
      {"nnUNetPlansv2.1", "nnUNetPlans"},
      {"nnUNetPlansv2.1_bs3x", "nnUNetPlans_bs3x"}};
  return v1_to_v2_names.contains(name) ? v1_to_v2_names.at(name) : validate_path_component(name);
}

std::string ModelName::get_directory_name() const {
  return fmt::format("{}__{}__{}", get_canonical_preset_name(trainer), get_canonical_preset_name(plans),
                     validate_path_component(configuration));
}

}  // namespace nnunet
