#include "model_archive/redaction.h"

#include <ranges>

#include "model_archive/checkpoint_files.h"
#include "planning/shareable.h"

namespace nnunet {
namespace {

// Other keys of nnU-Net's debug.json hold directories, the host's name and the text of dataset.json.
constexpr auto kDebugKeys = std::to_array<std::string_view>({"_best_ema",
                                                             "batch_size",
                                                             "configuration_name",
                                                             "cudnn_version",
                                                             "current_epoch",
                                                             "device",
                                                             "enable_deep_supervision",
                                                             "fold",
                                                             "gpu_name",
                                                             "inference_allowed_mirroring_axes",
                                                             "initial_lr",
                                                             "is_cascaded",
                                                             "is_ddp",
                                                             "network",
                                                             "num_epochs",
                                                             "num_input_channels",
                                                             "num_iterations_per_epoch",
                                                             "num_val_iterations_per_epoch",
                                                             "oversample_foreground_percent",
                                                             "torch_version",
                                                             "weight_decay"});
constexpr auto kSummaryKeys = std::to_array<std::string_view>({"foreground_mean", "mean"});
constexpr auto kFingerprintKeys =
    std::to_array<std::string_view>({"foreground_intensity_properties_per_channel",
                                     "median_relative_size_after_cropping", "shapes_after_crop", "spacings"});

Json select_keys(const Json& object, std::span<const std::string_view> keys) {
  Json result = Json::object();
  for (const auto& [key, value] : object.items()) {
    if (std::ranges::contains(keys, key)) result[key] = value;
  }
  return result;
}

Json redact_fingerprint(const Json& fingerprint) {
  Json result = select_keys(fingerprint, kFingerprintKeys);
  // Under kExtraKey, scalars are settings and hashes, which are kept. Other values are per-case tables.
  for (const Json extras = get_extra_fields(fingerprint); const auto& [key, value] : extras.items()) {
    if (value.is_primitive()) result[kExtraKey][key] = value;
  }
  return result;
}

Json redact_summary(const Json& summary, bool should_keep_case_names) {
  Json result = select_keys(summary, kSummaryKeys);
  // Readers expect the key, even without cases.
  Json& cases = result["metric_per_case"] = Json::array();
  if (should_keep_case_names) cases = get_json_field(summary, "metric_per_case", Json::array());
  for (Json& entry : cases) {
    for (const char* key : {"prediction_file", "reference_file"})
      entry[key] = fs::path(get_json_field<std::string>(entry, key, "")).filename().string();
  }
  if (const Json extras = get_extra_fields(summary); extras.contains("absent"))
    set_extra_field(result, "absent", extras["absent"]);
  return result;
}

// Returns the path of `file` relative to nnUNet_results. `file` must be in DATASET/MODEL/CROSS_VALIDATION or
// in DATASET/ensembles/ENSEMBLE.
std::string make_relative_path(const fs::path& file, const std::string& dataset) {
  const fs::path directory = file.parent_path();
  return dataset / directory.parent_path().filename() / directory.filename() / file.filename();
}

Json redact_inference_information(Json information, const std::string& dataset) {
  if (!information.contains("best_model_or_ensemble")) return information;
  for (Json& value : information["best_model_or_ensemble"]) {
    if (value.is_string() && value.get<std::string>().contains('/'))
      value = make_relative_path(value.get<std::string>(), dataset);
  }
  return information;
}

// Makes the path after `flag` relative to $nnUNet_results. nnU-Net does not quote paths, which may contain
// spaces, so the path is taken to end with `file_name`.
void redact_argument(std::string& line, std::string_view flag, std::string_view file_name,
                     const std::string& dataset) {
  const std::size_t flag_offset = line.find(flag);
  if (flag_offset == std::string::npos) return;
  const std::size_t begin = flag_offset + flag.size();
  std::size_t end = line.find(file_name, begin);
  if (end == std::string::npos || line.substr(begin).starts_with("\"$")) return;
  end += file_name.size();
  const std::string path = make_relative_path(line.substr(begin, end - begin), dataset);
  if (line.substr(end).starts_with('\'')) ++end;
  std::string argument = "\"${nnUNet_results:-nnUNet_results}/";
  for (const char character : path) {
    if (std::string_view("\"$`\\").contains(character)) argument += '\\';
    argument += character;
  }
  line.replace(begin, end - begin, argument + '"');
}

std::string redact_instructions(std::string_view text, const std::string& dataset) {
  std::string result;
  for (const auto line_range : std::views::split(text, '\n')) {
    std::string line(line_range.begin(), line_range.end());
    redact_argument(line, "-pp_pkl_file ", "postprocessing.pkl", dataset);
    redact_argument(line, "-plans_json ", "plans.json", dataset);
    const bool has_absolute_path =
        std::ranges::any_of(std::array{" /", " '/", " \"/", "=/", " ~/", ":\\"},
                            [&](const char* start) { return (" " + line).contains(start); });
    if (!has_absolute_path) result += line + '\n';
  }
  if (!result.empty()) result.pop_back();
  return result;
}

std::function<Json(const Json&)> find_json_redaction(const std::string& name, const std::string& dataset,
                                                     bool should_keep_case_names) {
  if (name == "dataset.json") return make_shareable_dataset_json;
  if (name == "recipe.json") return make_shareable_recipe_json;
  if (name == "dataset_fingerprint.json") return redact_fingerprint;
  if (name == "debug.json") return [](const Json& json) { return select_keys(json, kDebugKeys); };
  if (name == "summary.json")
    return [=](const Json& json) { return redact_summary(json, should_keep_case_names); };
  if (name == "inference_information.json")
    return [=](const Json& json) { return redact_inference_information(json, dataset); };
  return {};
}

}  // namespace

bool write_redacted_copy(const fs::path& file, const fs::path& redacted_file, const std::string& dataset,
                         bool should_keep_case_names) {
  if (is_checkpoint_file(file)) return write_redacted_checkpoint(file, redacted_file);
  if (file.filename() == "inference_instructions.txt") {
    write_file(redacted_file, redact_instructions(as_string_view(read_file(file)), dataset));
    return true;
  }
  const auto redact_json = find_json_redaction(file.filename(), dataset, should_keep_case_names);
  if (!redact_json) return false;
  const Json original_json = read_json(file),
             redacted_json = with_error_context(file.string(), [&] { return redact_json(original_json); });
  if (redacted_json == original_json) return false;
  write_json(redacted_file, redacted_json);
  return true;
}

}  // namespace nnunet
