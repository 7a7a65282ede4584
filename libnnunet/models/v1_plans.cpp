#include "models/v1_plans.h"

#include "formats/pickle.h"
#include "planning/plans.h"
#include "planning/presets.h"

namespace nnunet {
namespace {

constexpr Index kMaxClassCount = 255;  // v1 writes 8-bit masks

// Returns the entry of one channel in a dictionary whose keys are channel indices.
const Json& get_channel_entry(const Json& object, const char* key, Index channel) {
  return with_error_context(
      key, [&] { return std::cref(get_json_member(get_json_member(object, key), std::to_string(channel))); });
}

Shape read_shape(const Json& sizes, std::size_t dimension_count) {
  require(sizes.is_array() && sizes.size() == dimension_count,
          "a kernel size or stride is {:.100}; expected {} numbers", sizes.dump(), dimension_count);
  Shape shape{1, 1, 1};
  std::ranges::copy(sizes.get<std::vector<Index>>(), shape.end() - dimension_count);
  return shape;
}

// The oldest plans give only each axis's number of halvings, which are then the last ones.
Json list_default_strides(const std::vector<int>& halving_counts) {
  const int count = halving_counts.empty() ? 0 : std::clamp(std::ranges::max(halving_counts), 0, 16);
  Json strides = Json::array();
  for (int i = 0; i < count; ++i) {
    Json& stride = strides.emplace_back();
    for (const int halving_count : halving_counts) stride.push_back(i + halving_count >= count ? 2 : 1);
  }
  return strides;
}

// A v1 decoder stage has the kernel of the next lower resolution, and a v2 stage has one kernel for its
// encoder and decoder. So each stage gets the larger of the two, and the weights are zero-padded to it.
Architecture make_architecture(const Json& plans, const Json& stage_plans) {
  const std::size_t dimension_count = get_json_member(stage_plans, "patch_size").size();
  require(dimension_count == 2 || dimension_count == 3, "\"patch_size\" has {} entries; expected 2 or 3",
          dimension_count);
  const Json strides =
      stage_plans.contains("pool_op_kernel_sizes")
          ? stage_plans["pool_op_kernel_sizes"]
          : list_default_strides(get_json_field<std::vector<int>>(stage_plans, "num_pool_per_axis"));
  const auto kernels = get_json_field(stage_plans, "conv_kernel_sizes",
                                      std::vector<Json>(strides.size() + 1, std::vector(dimension_count, 3)));
  require(strides.is_array() && kernels.size() == strides.size() + 1,
          "\"conv_kernel_sizes\" has {} entries; expected {}", kernels.size(), strides.size() + 1);
  const int convolution_count = get_json_field(plans, "conv_per_stage", 2);
  const Index max_feature_count = dimension_count == 3 ? 320 : 480;
  Architecture architecture{.dimension_count = static_cast<int>(dimension_count)};
  Index feature_count = get_json_field<int>(plans, "base_num_features");
  for (std::size_t s = 0; s < kernels.size();
       ++s, feature_count = std::min(2 * feature_count, max_feature_count)) {
    Shape kernel = read_shape(kernels[s], dimension_count);
    std::ranges::transform(kernel, read_shape(kernels[std::min(s + 1, strides.size())], dimension_count),
                           kernel.begin(), std::ranges::max);
    architecture.stages.push_back({feature_count, kernel,
                                   s == 0 ? Shape{1, 1, 1} : read_shape(strides[s - 1], dimension_count),
                                   convolution_count, convolution_count});
  }
  return architecture;
}

Json make_intensity_json(const Json& plans) {
  const Json& properties = get_json_member(plans, "dataset_properties");
  std::vector<IntensityStatistics> channels(get_json_member(properties, "modalities").size(),
                                            {0, 0, 0, 0, 0, 0, 0});
  // v1 measures intensities only if a channel is CT.
  for (Index c = 0;
       c < std::ssize(channels) && !get_json_field(properties, "intensityproperties", Json()).is_null();
       ++c) {
    const auto get_statistic = [&](const char* key) {
      return get_json_field<double>(get_channel_entry(properties, "intensityproperties", c), key, NAN);
    };
    channels[c] = {get_statistic("mn"),
                   get_statistic("mx"),
                   get_statistic("mean"),
                   get_statistic("sd"),
                   get_statistic("median"),
                   get_statistic("percentile_00_5"),
                   get_statistic("percentile_99_5")};
  }
  return to_json(channels);
}

}  // namespace

V1Plans::V1Plans(const fs::path& file) {
  const Bytes bytes = read_file(file);
  json_ =
      with_error_context(file.string(), [&] { return Pickle(as_string_view(bytes)).get_root().to_json(); });
}

Json V1Plans::make_configuration_json(const Json& stage_plans) const {
  const auto preprocessor = get_json_field<std::string>(json_, "preprocessor_name", "GenericPreprocessor");
  require(preprocessor == "GenericPreprocessor" || preprocessor == "PreprocessorFor2D",
          "the preprocessor {:.200?} is not supported; expected GenericPreprocessor or PreprocessorFor2D",
          preprocessor);
  const Architecture architecture = make_architecture(json_, stage_plans);
  const auto read_axes = [&](const char* key) {
    return get_last_axes(get_json_field<std::array<double, 3>>(stage_plans, key),
                         architecture.dimension_count);
  };
  Json json{{"preprocessor_name", "DefaultPreprocessor"},
            {"batch_size", get_json_member(stage_plans, "batch_size")},
            {"patch_size", stage_plans["patch_size"]},
            {"median_image_size_in_voxels", read_axes("median_patient_size_in_voxels")},
            {"spacing", read_axes("current_spacing")}};
  const std::map<std::string, NormalizationScheme> schemes{{"CT", NormalizationScheme::ct},
                                                           {"nonCT", NormalizationScheme::z_score},
                                                           {"noNorm", NormalizationScheme::none}};
  for (Index c = 0; c < get_json_field<int>(json_, "num_modalities"); ++c) {
    const auto scheme = get_channel_entry(json_, "normalization_schemes", c).get<std::string>();
    const Json& mask_flag = get_channel_entry(json_, "use_mask_for_norm", c);
    const bool uses_mask = (mask_flag == true || mask_flag == 1) && scheme != "noNorm";
    require(schemes.contains(scheme) && !(scheme == "CT" && uses_mask),
            "channel {} has the normalisation {:.200?} with \"use_mask_for_norm\" {}; expected nonCT, "
            "noNorm, or CT without a mask",
            c, scheme, uses_mask);
    json["normalization_schemes"].push_back(get_normalization_name(schemes.at(scheme)));
    json["use_mask_for_norm"].push_back(uses_mask);
  }
  for (const Json planner = read_preset("planners", "ExperimentPlanner");
       const auto& [kind, function] : planner["resampling"].items()) {
    json["resampling_fn_" + kind] = function[0];
    json["resampling_fn_" + kind + "_kwargs"] = function[1];
  }
  json["resampling_fn_seg_kwargs"]["seg_tiebreak"] = "highest";
  json["architecture"] = to_json(architecture);
  json["batch_dice"] = architecture.dimension_count == 2 || get_stage_count() > 1;
  set_extra_field(json, "follows_v1", true);
  return json;
}

Json V1Plans::make_plans_json(const std::string& dataset_name, int stage) const {
  const Json& stage_plans = get_channel_entry(json_, "plans_per_stage", stage);
  Json configuration = make_configuration_json(stage_plans);
  const std::string name = configuration["patch_size"].size() == 2 ? "2d"
                           : stage + 1 < get_stage_count()         ? "3d_lowres"
                                                                   : "3d_fullres";
  configuration["data_identifier"] = "nnUNetPlans_v1_" + name;
  const Json& full_resolution_plans = get_channel_entry(json_, "plans_per_stage", get_stage_count() - 1);
  const auto read_axis_order = [&](const char* key) {
    return get_json_field(json_, key, AxisOrder().source_axes);
  };
  return {{"dataset_name", dataset_name},
          {"plans_name", "nnUNetPlans"},
          {"original_median_spacing_after_transp", get_json_member(full_resolution_plans, "current_spacing")},
          {"original_median_shape_after_transp",
           get_json_member(full_resolution_plans, "median_patient_size_in_voxels")},
          {"image_reader_writer", "SimpleITKIO"},
          {"transpose_forward", read_axis_order("transpose_forward")},
          {"transpose_backward", read_axis_order("transpose_backward")},
          {"configurations", {{name, configuration}}},
          {"experiment_planner_used", "ExperimentPlanner"},
          {"label_manager", "LabelManager"},
          {"foreground_intensity_properties_per_channel", make_intensity_json(json_)}};
}

Json V1Plans::make_dataset_json() const {
  const auto class_count = get_json_field<int>(json_, "num_classes");
  require(class_count >= 1 && class_count <= kMaxClassCount, "\"num_classes\" is {}; expected 1 to {}",
          class_count, kMaxClassCount);
  const Json& properties = get_json_member(json_, "dataset_properties");
  Json json{{"channel_names", get_json_member(properties, "modalities")},
            {"labels", {{"background", 0}}},
            {"numTraining", get_json_field(properties, "all_sizes", Json::array()).size()},
            {"file_ending", ".nii.gz"}};
  for (int label = 1; label <= class_count; ++label) json["labels"][fmt::format("label_{}", label)] = label;
  return json;
}

}  // namespace nnunet
