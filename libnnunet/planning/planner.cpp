#include "planning/planner.h"

#include <fmt/ranges.h>

#include "base/statistics.h"
#include "planning/presets.h"
#include "planning/topology.h"

namespace nnunet {
namespace {

using FractionalShape = std::array<double, 3>;  // a shape whose sizes need not be integers

constexpr double kAnisotropyThreshold = 3;

double compute_axis_product(const FractionalShape& shape) { return shape[0] * shape[1] * shape[2]; }

FractionalShape to_fractional_shape(const Shape& shape) {
  return {static_cast<double>(shape[0]), static_cast<double>(shape[1]), static_cast<double>(shape[2])};
}

template <class T>
FractionalShape compute_axis_percentiles(const std::vector<std::array<T, 3>>& rows, double percent) {
  FractionalShape percentiles{};
  for (int axis = 0; axis < 3; ++axis) {
    std::vector<double> column(rows.size());
    std::ranges::transform(rows, column.begin(),
                           [&](const auto& row) { return static_cast<double>(row[axis]); });
    percentiles[axis] = compute_percentile(std::move(column), percent);
  }
  return percentiles;
}

AxisOrder make_axis_first_order(Index axis) {
  AxisOrder order;
  std::rotate(order.source_axes.begin(), order.source_axes.begin() + axis,
              order.source_axes.begin() + axis + 1);
  return order;
}

AxisOrder make_coarsest_first_order(const Spacing& spacing) {
  return make_axis_first_order(std::ranges::max_element(spacing) - spacing.begin());
}

// Returns the only axis along which every cropped case has length 1, if there is exactly one.
std::optional<Index> find_singleton_axis(const Fingerprint& fingerprint) {
  const FractionalShape max_shape = compute_axis_percentiles(fingerprint.shapes_after_crop, 100);
  if (std::ranges::count(max_shape, 1) != 1) return std::nullopt;
  return std::ranges::find(max_shape, 1) - max_shape.begin();
}

// Returns the median spacing. If the median case has few, thick slices, the slice axis gets the 10th
// percentile instead (but stays coarser than the other axes), so that thin-slice cases lose less resolution.
Spacing choose_target_spacing(const Fingerprint& fingerprint) {
  Spacing target_spacing = compute_axis_percentiles(fingerprint.spacings, 50);
  const AxisOrder order = make_coarsest_first_order(target_spacing);
  const FractionalShape spacing = order.permute_values(target_spacing),
                        size =
                            order.permute_values(compute_axis_percentiles(fingerprint.shapes_after_crop, 50));
  const double in_plane_spacing = std::max(spacing[1], spacing[2]);
  if (spacing[0] > kAnisotropyThreshold * in_plane_spacing &&
      size[0] * kAnisotropyThreshold < std::min(size[1], size[2])) {
    const double thin_slice_spacing =
        compute_axis_percentiles(fingerprint.spacings, 10)[order.source_axes[0]];
    target_spacing[order.source_axes[0]] =
        thin_slice_spacing < in_plane_spacing ? in_plane_spacing + 1e-5 : thin_slice_spacing;
  }
  return target_spacing;
}

class Planner {
 public:
  Planner(Json settings, const DatasetDescription& description, const Fingerprint& fingerprint)
      : settings_(std::move(settings)), description_(description), fingerprint_(fingerprint) {}

  Json make_configurations(const Spacing& spacing, const FractionalShape& median_shape) const {
    const double case_voxel_count = compute_axis_product(median_shape);
    Json configurations{
        {"2d",
         make_configuration_json(
             "2d", fit_configuration(2, spacing, {1, median_shape[1], median_shape[2]}, case_voxel_count),
             true)}};
    if (median_shape[0] == 1 || find_singleton_axis(fingerprint_)) return configurations;
    const ConfigurationPlan fullres_plan = fit_configuration(3, spacing, median_shape, case_voxel_count);
    const std::optional<ConfigurationPlan> lowres_plan = fit_low_resolution(fullres_plan);
    if (lowres_plan) {
      configurations["3d_lowres"] = make_configuration_json("3d_lowres", *lowres_plan, false);
      configurations["3d_lowres"]["next_stage"] = "3d_cascade_fullres";
    }
    configurations["3d_fullres"] =
        make_configuration_json("3d_fullres", fullres_plan, lowres_plan.has_value());
    if (lowres_plan)
      configurations["3d_cascade_fullres"] = {{"inherits_from", "3d_fullres"},
                                              {"previous_stage", "3d_lowres"}};
    return configurations;
  }

 private:
  struct ConfigurationPlan {
    Topology topology;
    Spacing spacing;
    FractionalShape median_shape;
    Index batch_size;
  };

  static double read_positive_number(const Json& settings, const std::string& key) {
    const auto value = get_json_field<double>(settings, key);
    require(value > 0 && std::isfinite(value), "\"{}\" must be finite and above 0, not {}", key, value);
    return value;
  }

  Topology make_topology(int dimension_count, const Spacing& spacing, const FractionalShape& patch) const {
    Topology topology = compute_topology(
        dimension_count, spacing, patch,
        static_cast<int>(std::ceil(read_positive_number(settings_, "min_feature_map_edge"))));
    const auto block_counts = get_json_field<std::vector<int>>(settings_, "encoder_blocks");
    require(!block_counts.empty(), "\"encoder_blocks\" is empty; expected at least one block count");
    if (get_json_field<bool>(settings_, "residual_encoder")) topology.architecture.class_name = kResidualUNet;
    auto feature_count = get_json_field<Index>(settings_, "base_features");
    for (std::size_t s = 0; Stage& stage : topology.architecture.stages) {
      stage.feature_count =
          std::min(feature_count,
                   get_json_field<Index>(settings_[fmt::format("{}d", dimension_count)], "max_features"));
      stage.encoder_block_count = block_counts[std::min(s++, block_counts.size() - 1)];
      stage.decoder_conv_count = get_json_field<int>(settings_, "decoder_convs");
      feature_count = 2 * stage.feature_count;
    }
    return topology;
  }

  // Returns a patch of 256^3 (3D) or 2048^2 (2D) voxels with equal physical edge lengths, clamped to
  // `median_shape`.
  static FractionalShape make_initial_patch(int dimension_count, const Spacing& spacing,
                                            const FractionalShape& median_shape) {
    const FractionalShape voxels_per_mm{dimension_count == 2 ? 1 : 1 / spacing[0], 1 / spacing[1],
                                        1 / spacing[2]};
    const double scale = std::pow(
        (dimension_count == 2 ? 2048.0 * 2048 : 256.0 * 256 * 256) / compute_axis_product(voxels_per_mm),
        1.0 / dimension_count);
    FractionalShape patch{};
    for (int axis = 0; axis < 3; ++axis)
      patch[axis] = std::clamp(std::nearbyint(voxels_per_mm[axis] * scale), 1.0, median_shape[axis]);
    return patch;
  }

  // Reduces the patch by one shape divisor along the axis where it is largest relative to `median_shape`.
  Topology shrink_patch(const Topology& topology, const Spacing& spacing,
                        const FractionalShape& median_shape) const {
    const int dimension_count = topology.architecture.dimension_count;
    const FractionalShape patch = to_fractional_shape(topology.patch);
    int axis = 2;
    for (int other_axis = 1; other_axis >= 3 - dimension_count; --other_axis) {
      if (patch[other_axis] / median_shape[other_axis] > patch[axis] / median_shape[axis]) axis = other_axis;
    }
    const auto subtract_divisor = [&](const Topology& divisor_topology) {
      FractionalShape smaller_patch = patch;
      smaller_patch[axis] -= static_cast<double>(get_shape_divisor(divisor_topology.architecture)[axis]);
      require(smaller_patch[axis] >= 1, "no network fits in {} GB", settings_["gpu_memory_gb"].dump());
      return make_topology(dimension_count, spacing, smaller_patch);
    };
    // The smaller patch may need fewer downsampling stages and so have a smaller divisor. The inner call
    // finds that divisor, and the outer call subtracts it from the original patch.
    return subtract_divisor(subtract_divisor(topology));
  }

  // Shrinks the patch until it fits the memory budget, and then chooses the batch size.
  ConfigurationPlan fit_configuration(int dimension_count, const Spacing& spacing,
                                      const FractionalShape& median_shape, double case_voxel_count) const {
    const Json& limits = settings_[fmt::format("{}d", dimension_count)];
    const double budget =
        read_positive_number(limits, "budget") *
        (read_positive_number(settings_, "gpu_memory_gb") / read_positive_number(settings_, "budget_gb"));
    const double budget_batch_size = read_positive_number(limits, "budget_batch_size"),
                 fit_batch_size = read_positive_number(limits, "fit_batch_size");
    Topology topology =
        make_topology(dimension_count, spacing, make_initial_patch(dimension_count, spacing, median_shape));
    const auto estimate_cost = [&] {
      return compute_feature_map_size(topology.architecture, topology.patch,
                                      std::ssize(description_.labels.names));
    };
    while (estimate_cost() / budget_batch_size * fit_batch_size > budget)
      topology = shrink_patch(topology, spacing, median_shape);

    const double case_count =
        get_json_field(description_.json, "numTraining", static_cast<double>(fingerprint_.spacings.size()));
    const double max_batch_size = case_voxel_count * case_count *
                                  read_positive_number(settings_, "max_dataset_covered") /
                                  compute_axis_product(to_fractional_shape(topology.patch));
    const Index batch_size =
        std::min(round_to_even(budget / estimate_cost() * budget_batch_size), round_to_even(max_batch_size));
    return {topology, spacing, median_shape,
            std::max(batch_size, get_json_field<Index>(settings_, "min_batch_size"))};
  }

  // Increases the spacing in steps of 3%, finest axes first, until a patch covers "low_resolution_coverage"
  // of the median case. Returns nullopt if this reduces the voxel count by a factor of less than 2.
  std::optional<ConfigurationPlan> fit_low_resolution(const ConfigurationPlan& fullres_plan) const {
    ConfigurationPlan lowres_plan = fullres_plan;
    double case_voxel_count = compute_axis_product(fullres_plan.median_shape);
    while (compute_axis_product(to_fractional_shape(lowres_plan.topology.patch)) / case_voxel_count <
           std::min(1.0, get_json_field<double>(settings_, "low_resolution_coverage"))) {
      Spacing spacing = lowres_plan.spacing;
      const double max_spacing = std::ranges::max(spacing);
      const bool is_anisotropic = max_spacing / std::ranges::min(spacing) > 2;
      FractionalShape shape{}, rounded_shape{};
      for (int axis = 0; axis < 3; ++axis) {
        if (!is_anisotropic || max_spacing / spacing[axis] > 2) spacing[axis] *= 1.03;
        shape[axis] = fullres_plan.spacing[axis] / spacing[axis] * fullres_plan.median_shape[axis];
        rounded_shape[axis] = std::max(1.0, std::nearbyint(shape[axis]));
      }
      case_voxel_count = compute_axis_product(shape);
      lowres_plan = fit_configuration(3, spacing, rounded_shape, case_voxel_count);
    }
    return compute_axis_product(fullres_plan.median_shape) / case_voxel_count < 2
               ? std::nullopt
               : std::optional(lowres_plan);
  }

  Json make_configuration_json(const std::string& name, const ConfigurationPlan& plan,
                               bool batch_dice) const {
    const int dimension_count = plan.topology.architecture.dimension_count;
    const auto shared_plans_name = get_json_field<std::string>(settings_, "shares_data_with", "");
    const std::string identifier_prefix = shared_plans_name.empty() || name == "3d_lowres"
                                              ? get_json_field<std::string>(settings_, "plans_name")
                                              : shared_plans_name;
    Json json{{"data_identifier", identifier_prefix + "_" + name},
              {"preprocessor_name", "DefaultPreprocessor"},
              {"batch_size", plan.batch_size},
              {"patch_size", get_last_axes(plan.topology.patch, dimension_count)},
              {"median_image_size_in_voxels", get_last_axes(plan.median_shape, dimension_count)},
              {"spacing", get_last_axes(plan.spacing, dimension_count)}};
    for (const std::string& channel : description_.channel_names) {
      const NormalizationScheme scheme = get_channel_normalization(channel);
      json["normalization_schemes"].push_back(get_normalization_name(scheme));
      json["use_mask_for_norm"].push_back(scheme == NormalizationScheme::z_score &&
                                          fingerprint_.median_relative_size_after_cropping < 0.75);
    }
    const Json& resampling = settings_["resampling"];
    for (const std::string data_kind : {"data", "seg", "probabilities"}) {
      const Json& function_and_arguments = resampling[data_kind];
      require(function_and_arguments.is_array() && function_and_arguments.size() == 2,
              "resampling: \"{}\" must be [function, arguments]; got a JSON {} of size {}", data_kind,
              function_and_arguments.type_name(), function_and_arguments.size());
      json["resampling_fn_" + data_kind] = function_and_arguments[0];
      json["resampling_fn_" + data_kind + "_kwargs"] = function_and_arguments[1];
    }
    json["architecture"] = to_json(plan.topology.architecture);
    json["batch_dice"] = batch_dice;
    return json;
  }

  Json settings_;
  const DatasetDescription& description_;
  const Fingerprint& fingerprint_;
};

}  // namespace

Json make_plans(const std::string& dataset, const DatasetDescription& description,
                const Fingerprint& fingerprint, const PlannerOptions& options) {
  require(options.preprocessor == "DefaultPreprocessor",
          "the preprocessor {} is not supported; expected DefaultPreprocessor", options.preprocessor);
  require(std::ssize(fingerprint.intensities) == description.get_channel_count(),
          "the fingerprint has {} channels, but dataset.json has {}; extract the fingerprint again",
          fingerprint.intensities.size(), description.get_channel_count());
  Json settings = resolve_preset("planners", "ExperimentPlanner", options.planner);
  if (options.gpu_memory_gb) settings["gpu_memory_gb"] = *options.gpu_memory_gb;
  if (!options.plans_name.empty()) settings["plans_name"] = options.plans_name;

  Spacing spacing = choose_target_spacing(fingerprint);
  if (!options.target_spacing.empty()) {
    require(options.target_spacing.size() == 3 && std::ranges::min(options.target_spacing) > 0,
            "the target spacing must be 3 positive numbers, not {}", options.target_spacing);
    std::ranges::copy(options.target_spacing, spacing.begin());
    settings["shares_data_with"] = nullptr;  // cases of other plans have a different spacing
  }
  const std::optional<Index> singleton_axis = find_singleton_axis(fingerprint);
  const AxisOrder transpose =
      singleton_axis ? make_axis_first_order(*singleton_axis) : make_coarsest_first_order(spacing);
  std::vector<Shape> shapes(fingerprint.spacings.size());
  std::ranges::transform(fingerprint.shapes_after_crop, fingerprint.spacings, shapes.begin(),
                         [&](const Shape& shape, const Spacing& case_spacing) {
                           return compute_resampled_shape(shape, case_spacing, spacing);
                         });
  Shape median_shape{};
  std::ranges::transform(compute_axis_percentiles(fingerprint.shapes_after_crop, 50), median_shape.begin(),
                         round_to_even);
  const ImageReader reader = fingerprint.reader.value_or(description.get_reader());

  return with_error_context(options.planner, [&] {
    const Planner planner(settings, description, fingerprint);
    Json plans{{"dataset_name", dataset},
               {"plans_name", validate_path_component(get_json_field<std::string>(settings, "plans_name"))},
               {"original_median_spacing_after_transp",
                transpose.permute_values(compute_axis_percentiles(fingerprint.spacings, 50))},
               {"original_median_shape_after_transp", transpose.permute_values(median_shape)},
               {"image_reader_writer", reader.name},
               {"transpose_forward", transpose.source_axes},
               {"transpose_backward", transpose.get_inverse().source_axes},
               {"configurations",
                planner.make_configurations(transpose.permute_values(spacing),
                                            transpose.permute_values(compute_axis_percentiles(shapes, 50)))},
               {"experiment_planner_used", get_canonical_preset_name(options.planner)},
               {"label_manager", "LabelManager"},
               {"foreground_intensity_properties_per_channel", to_json(fingerprint.intensities)}};
    write_reader_settings(plans, reader);
    return plans;
  });
}

}  // namespace nnunet
