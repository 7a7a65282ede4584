#include "planning/plans.h"

#include <fmt/ranges.h>

#include "base/text.h"
#include "dataset/fingerprint.h"
#include "formats/array.h"
#include "planning/presets.h"

namespace nnunet {
namespace {

struct SchemeNames {
  const char* class_name;
  const char* channel_name;
};
// Indexed by `NormalizationScheme`.
constexpr std::array<SchemeNames, 5> kNormalizationSchemeNames{
    {{"ZScoreNormalization", "zscore"},
     {"CTNormalization", "ct"},
     {"NoNormalization", "nonorm"},
     {"RescaleTo01Normalization", "rescale_to_0_1"},
     {"RGBTo01Normalization", "rgb_to_0_1"}}};

ResamplingRule read_resampling_rule(const Json& configuration, const std::string& key, bool is_label_map) {
  const auto function = get_json_field<std::string>(configuration, key);
  const Json arguments = get_json_field(configuration, key + "_kwargs", Json::object());
  if (function == "no_resampling_hack") return {.order = 1, .is_enabled = false};
  ResamplingRule rule{.anisotropy_threshold =
                          get_json_field(arguments, "separate_z_anisotropy_threshold", 3.0)};
  if (!arguments.contains("force_separate_z")) rule.force_separate_z = false;
  if (!get_json_field(arguments, "force_separate_z", Json()).is_null())
    rule.force_separate_z = get_json_field<bool>(arguments, "force_separate_z");
  constexpr auto kTiebreakNames = std::to_array<std::string_view>({"nearest", "lowest", "highest"});
  const auto tiebreak_name = get_json_field<std::string>(arguments, "seg_tiebreak", "nearest");
  const auto* tiebreak = std::ranges::find(kTiebreakNames, tiebreak_name);
  require(tiebreak != kTiebreakNames.end(), "\"seg_tiebreak\" is {:?}; expected one of {}", tiebreak_name,
          kTiebreakNames);
  rule.tiebreak = static_cast<LabelTiebreak>(tiebreak - kTiebreakNames.begin());
  bool is_supported = true;
  if (function == "resample_torch_fornnunet") {
    if (!arguments.contains("force_separate_z")) rule.force_separate_z.reset();
    rule.order = 1;
    is_supported =
        get_json_field<std::string>(arguments, "mode", "linear") == "linear" &&
        !get_json_field(arguments, "memefficient_seg_resampling", false) &&
        get_json_field<std::string>(arguments, "aniso_axis_mode", "nearest-exact") == "nearest-exact";
  } else {
    require(function == "resample_data_or_seg_to_shape",
            "\"{}\": the resampling function {} is not supported; expected resample_data_or_seg_to_shape, "
            "resample_torch_fornnunet or no_resampling_hack",
            key, function);
    rule.order = get_json_field(arguments, "order", 3);
    rule.order_z = get_json_field(arguments, "order_z", 0);
    const bool may_be_cubic = key == "resampling_fn_data";
    is_supported = (rule.order == 0 || rule.order == 1 || (rule.order == 3 && may_be_cubic)) &&
                   (rule.order_z == 0 || (rule.order_z == 1 && !is_label_map));
  }
  require(is_supported, "\"{}\" with the arguments {} is not supported", key, arguments.dump());
  return rule;
}

template <class T>
std::array<T, 3> read_axes(const Json& configuration, const std::string& key, int dimension_count,
                           T default_z) {
  const auto values = get_json_field<std::vector<T>>(configuration, key);
  require(std::ssize(values) == dimension_count && std::ranges::min(values) > 0,
          "\"{}\" must be {} positive numbers, not {}", key, dimension_count, values);
  return {dimension_count == 2 ? default_z : values.front(), values.end()[-2], values.back()};
}

void read_preprocessing(const Json& json, Configuration& configuration) {
  const auto preprocessor = get_json_field<std::string>(json, "preprocessor_name");
  require(preprocessor == "DefaultPreprocessor",
          "the preprocessor {} is not supported; expected DefaultPreprocessor", preprocessor);
  configuration.data_identifier =
      validate_path_component(get_json_field<std::string>(json, "data_identifier"));
  configuration.spacing = read_axes(json, "spacing", configuration.get_dimension_count(), 0.0);
  for (const auto& name : get_json_field<std::vector<std::string>>(json, "normalization_schemes")) {
    const auto* scheme = std::ranges::find(kNormalizationSchemeNames, name, &SchemeNames::class_name);
    require(scheme != kNormalizationSchemeNames.end(), "the normalisation scheme {} is not supported", name);
    configuration.normalization_schemes.push_back(
        static_cast<NormalizationScheme>(scheme - kNormalizationSchemeNames.begin()));
  }
  configuration.use_mask_for_norm = get_json_field<std::vector<bool>>(json, "use_mask_for_norm");
  require(configuration.use_mask_for_norm.size() == configuration.normalization_schemes.size(),
          "\"use_mask_for_norm\" has {} entries; expected {}, one per channel",
          configuration.use_mask_for_norm.size(), configuration.normalization_schemes.size());
  configuration.image_resampling = read_resampling_rule(json, "resampling_fn_data", false);
  configuration.label_resampling = read_resampling_rule(json, "resampling_fn_seg", true);
  configuration.logit_resampling = read_resampling_rule(json, "resampling_fn_probabilities", false);
  for (const char* key : {"spacing", "normalization_schemes", "use_mask_for_norm", "resampling_fn_data",
                          "resampling_fn_data_kwargs", "resampling_fn_seg", "resampling_fn_seg_kwargs"}) {
    configuration.preprocessing_settings += get_json_field(json, key, Json()).dump();
  }
  configuration.follows_v1 = get_json_field(get_extra_fields(json), "follows_v1", false);
  if (configuration.follows_v1) configuration.preprocessing_settings += "v1";
}

Configuration read_configuration(const std::string& name, const Json& json,
                                 const std::optional<Architecture>& architecture) {
  const auto dimension_count = static_cast<int>(get_json_member(json, "patch_size").size());
  require(dimension_count == 2 || dimension_count == 3, "\"patch_size\" has {} entries; expected 2 or 3",
          dimension_count);
  if (architecture) {
    require(architecture->dimension_count == dimension_count,
            "the patch is {}D, but {} requires a {}D configuration", dimension_count,
            architecture->class_name, architecture->dimension_count);
  }
  Configuration configuration{
      .name = name,
      .batch_size = get_json_field<Index>(json, "batch_size"),
      .patch_size = read_axes<Index>(json, "patch_size", dimension_count, 1),
      .median_shape = read_axes(json, "median_image_size_in_voxels", dimension_count, 1.0),
      .architecture = architecture ? *architecture : read_architecture(json),
      .batch_dice = get_json_field<bool>(json, "batch_dice"),
      .previous_stage = get_json_field<std::string>(json, "previous_stage", "")};
  require(configuration.batch_size >= 1 && configuration.batch_size <= 1 << 16,
          "\"batch_size\" must be from 1 to 65536, not {}", configuration.batch_size);
  require(compute_element_count(configuration.patch_size) <= 1 << 28, ErrorCode::limit_exceeded,
          "\"patch_size\" {} exceeds the limit of 2^28 voxels",
          get_last_axes(configuration.patch_size, dimension_count));
  const Shape divisor = get_shape_divisor(configuration.architecture);
  for (int axis = 0; axis < 3; ++axis) {
    require(configuration.patch_size[axis] % divisor[axis] == 0,
            "\"patch_size\" {} must be divisible by the product of the network's strides, {}",
            get_last_axes(configuration.patch_size, dimension_count),
            get_last_axes(divisor, dimension_count));
  }
  read_preprocessing(json, configuration);
  for (const Json& stage : get_json_field(json, "next_stage", Json::array()))
    configuration.next_stages.push_back(validate_path_component(stage));
  return configuration;
}

Plans apply_overlay(const fs::path& directory, const std::string& name_or_file) {
  const Json overlay_changes = read_preset("overlays", name_or_file);
  Json overlay{{"base", "nnUNetPlans"}, {"batch_size_factor", 1}, {"configurations", Json::object()}};
  with_error_context(name_or_file, [&] { merge_settings(overlay, overlay_changes); });
  const Plans base_plans = Plans::read(
      directory / (get_canonical_preset_name(get_json_field<std::string>(overlay, "base")) + ".json"));
  Json json = base_plans.json;
  with_error_context(name_or_file, [&] {
    json["plans_name"] = get_canonical_preset_name(name_or_file);
    const auto factor = get_json_field<double>(overlay, "batch_size_factor");
    require(factor > 0 && factor <= 1024, "\"batch_size_factor\" must be above 0 and at most 1024, not {}",
            factor);
    for (Json& configuration : json["configurations"]) {
      if (configuration.contains("batch_size"))
        configuration["batch_size"] =
            std::lround(get_json_field<double>(configuration, "batch_size") * factor);
    }
    // An overlay may set any key that occurs in some base configuration. Other keys are rejected as
    // misspellings.
    Json known_keys{{"inherits_from", nullptr}, {"previous_stage", nullptr}, {"next_stage", nullptr}};
    for (const Json& configuration : base_plans.json["configurations"]) known_keys.update(configuration);
    for (const auto& [name, changes] : overlay["configurations"].items()) {
      for (const std::string& key : list_json_keys(changes)) {
        if (!known_keys.contains(key))
          fail("{}: unknown key {:?}; {}", name, key, format_suggestion(key, list_json_keys(known_keys)));
      }
      json["configurations"][name].merge_patch(changes);
    }
  });
  return {json, name_or_file};
}

}  // namespace

NormalizationScheme get_channel_normalization(const std::string& channel_name) {
  const auto* scheme =
      std::ranges::find(kNormalizationSchemeNames, to_lower_case(channel_name), &SchemeNames::channel_name);
  return scheme == kNormalizationSchemeNames.end()
             ? NormalizationScheme::z_score
             : static_cast<NormalizationScheme>(scheme - kNormalizationSchemeNames.begin());
}

std::string get_normalization_name(NormalizationScheme scheme) {
  return kNormalizationSchemeNames[static_cast<int>(scheme)].class_name;
}

Spacing Configuration::get_target_spacing(const Spacing& case_spacing) const {
  return {get_dimension_count() == 2 ? case_spacing[0] : spacing[0], spacing[1], spacing[2]};
}

Shape Configuration::compute_target_shape(const Shape& case_shape, const Spacing& case_spacing) const {
  return image_resampling.is_enabled
             ? compute_resampled_shape(case_shape, case_spacing, get_target_spacing(case_spacing))
             : case_shape;
}

Plans::Plans(Json plans, std::string source) : json(std::move(plans)), source_(std::move(source)) {
  with_error_context(source_, [&] {
    dataset_name = validate_path_component(get_json_field<std::string>(json, "dataset_name"));
    name = validate_path_component(get_json_field<std::string>(json, "plans_name"));
    reader = read_reader_settings(json, get_json_field<std::string>(json, "image_reader_writer"));
    transpose.source_axes = get_json_field<std::array<int, 3>>(json, "transpose_forward");
    require(std::ranges::is_permutation(transpose.source_axes, AxisOrder().source_axes),
            "\"transpose_forward\" must be a permutation of [0, 1, 2], not {}", transpose.source_axes);
    const std::string legacy_key = "foreground_intensity_properties_by_modality";
    intensities = intensities_from_json(get_json_member(
        json, json.contains(legacy_key) ? legacy_key : "foreground_intensity_properties_per_channel"));
    require(get_json_member(json, "configurations").is_object(),
            "\"configurations\" must be an object that maps names to configurations, not a JSON {}",
            get_json_member(json, "configurations").type_name());
    const auto label_manager = get_json_field<std::string>(json, "label_manager", "LabelManager");
    require(label_manager == "LabelManager", "\"label_manager\" {} is not supported; expected LabelManager",
            label_manager);
  });
}

Plans Plans::read(const fs::path& file) {
  require(fs::exists(file), "{} is missing; run nnunet_plan_and_preprocess to generate plans", file.string());
  return {read_json(file), file.string()};
}

Plans Plans::find(const fs::path& directory, const std::string& name_or_file) {
  if (is_yaml_file(name_or_file)) return apply_overlay(directory, name_or_file);
  const std::string name = get_canonical_preset_name(name_or_file);
  const fs::path file = directory / (name + ".json");
  if (!fs::exists(file) && std::ranges::contains(list_preset_names("overlays"), name))
    return apply_overlay(directory, name);
  return read(file);
}

std::vector<std::string> Plans::get_configuration_names() const {
  return list_json_keys(json["configurations"]);
}

bool Plans::has_configuration(const std::string& configuration_name) const {
  return json["configurations"].contains(configuration_name);
}

Json Plans::resolve_inheritance(const std::string& configuration_name, int depth) const {
  if (!has_configuration(configuration_name))
    fail("there is no configuration {:?}; {}", configuration_name,
         format_suggestion(configuration_name, get_configuration_names()));
  require(depth < 32, "\"inherits_from\" is cyclic or 32 levels deep at configuration {:?}",
          configuration_name);
  const Json& child_settings = json["configurations"][configuration_name];
  if (!child_settings.contains("inherits_from")) return child_settings;
  Json resolved_settings =
      resolve_inheritance(get_json_field<std::string>(child_settings, "inherits_from"), depth + 1);
  resolved_settings.update(child_settings);
  return resolved_settings;
}

Configuration Plans::get_configuration(const std::string& configuration_name,
                                       const std::optional<Architecture>& architecture) const {
  return with_error_context(source_, [&] {
    const Json settings = resolve_inheritance(configuration_name, 0);
    Configuration parsed_configuration = with_error_context(configuration_name, [&] {
      return read_configuration(validate_path_component(configuration_name), settings, architecture);
    });
    require(intensities.size() >= parsed_configuration.normalization_schemes.size(),
            "\"foreground_intensity_properties_per_channel\" has {} channels, but configuration {:?} has {}",
            intensities.size(), configuration_name, parsed_configuration.normalization_schemes.size());
    return parsed_configuration;
  });
}

}  // namespace nnunet
