#include "planning/architecture.h"

#include <fmt/ranges.h>

#include "formats/json.h"

namespace nnunet {
namespace {

constexpr std::string_view kPythonModulePrefix = "dynamic_network_architectures.architectures.unet.";
constexpr Index kMaxStageCount = 16, kMaxFeatureCount = 4096, kMaxBlockCount = 64;

std::string read_class_name(const Json& object, const std::string& key) {
  const auto path = get_json_field<std::string>(object, key, "None");
  return path.substr(path.rfind('.') + 1);
}

Index parse_bounded_integer(const Json& value, const std::string& key, Index max_value) {
  require(value.is_number() && value >= 1 && value <= max_value && value == value.get<Index>(),
          "\"{}\" contains {}, which is not a whole number from 1 to {}", key, value.dump(), max_value);
  return value.get<Index>();
}

// Returns entry `stage` of the list `object[key]`. A scalar instead of a list applies to all stages.
const Json& get_stage_entry(const Json& object, const std::string& key, Index stage, Index stage_count) {
  const Json& value = get_json_member(object, key);
  if (!value.is_array()) return value;
  require(std::ssize(value) == stage_count, "\"{}\" has {} entries; expected {}", key, value.size(),
          stage_count);
  return value[stage];
}

// Parses a kernel size or stride. A scalar instead of a list applies to all axes.
Shape parse_axis_sizes(const Json& value, const std::string& key, int dimension_count) {
  require(!value.is_array() || std::ssize(value) == dimension_count,
          "an entry of \"{}\" has {} values; expected {}, one per axis", key, value.size(), dimension_count);
  Shape shape{1, 1, 1};
  for (int i = 0; i < dimension_count; ++i)
    shape[3 - dimension_count + i] = parse_bounded_integer(value.is_array() ? value[i] : value, key, 7);
  return shape;
}

// Architectures that a program registers take whichever key the planner wrote.
std::string get_block_count_key(const std::string& class_name, const Json& arguments = {}) {
  const bool is_residual =
      class_name == kResidualUNet || (class_name != kPlainUNet && arguments.contains("n_blocks_per_stage"));
  return is_residual ? "n_blocks_per_stage" : "n_conv_per_stage";
}

void read_stages(const Json& arguments, Architecture& architecture) {
  const std::string block_count_key = get_block_count_key(architecture.class_name, arguments);
  const Index stage_count =
      parse_bounded_integer(get_json_member(arguments, "n_stages"), "n_stages", kMaxStageCount);
  require(stage_count >= 2, "\"n_stages\" is {}; a U-Net needs at least 2 stages", stage_count);
  for (Index s = 0; s < stage_count; ++s) {
    const auto read_stage_integer = [&](const std::string& key, Index max_value) {
      return parse_bounded_integer(get_stage_entry(arguments, key, s, stage_count), key, max_value);
    };
    const auto read_stage_shape = [&](const std::string& key) {
      return parse_axis_sizes(get_stage_entry(arguments, key, s, stage_count), key,
                              architecture.dimension_count);
    };
    Stage stage{read_stage_integer("features_per_stage", kMaxFeatureCount), read_stage_shape("kernel_sizes"),
                read_stage_shape("strides"),
                static_cast<int>(read_stage_integer(block_count_key, kMaxBlockCount))};
    if (s + 1 < stage_count) {
      const std::string key = "n_conv_per_stage_decoder";  // lowest resolution first
      stage.decoder_conv_count = static_cast<int>(parse_bounded_integer(
          get_stage_entry(arguments, key, stage_count - 2 - s, stage_count - 1), key, kMaxBlockCount));
    }
    for (const Index size : stage.kernel_size)
      require(size % 2 == 1, "\"kernel_sizes\" has the even size {} in stage {}; expected odd sizes", size,
              s);
    architecture.stages.push_back(stage);
  }
  require(architecture.stages[0].stride == Shape{1, 1, 1},
          "\"strides\" is {} in the first stage; expected 1 along every axis",
          get_last_axes(architecture.stages[0].stride, architecture.dimension_count));
}

void read_operations(const Json& arguments, Architecture& architecture) {
  const std::string norm = read_class_name(arguments, "norm_op"),
                    activation = read_class_name(arguments, "nonlin");
  const Json norm_arguments = get_json_field(arguments, "norm_op_kwargs", Json::object());
  require(norm.starts_with("InstanceNorm") || norm.starts_with("BatchNorm"),
          "\"norm_op\" {} is not supported; expected InstanceNorm or BatchNorm", norm);
  architecture.norm_type = norm.starts_with("BatchNorm") ? NormType::batch : NormType::instance;
  const bool is_batch_norm = architecture.norm_type == NormType::batch;
  require(get_json_field(norm_arguments, "affine", is_batch_norm) &&
              get_json_field(norm_arguments, "track_running_stats", is_batch_norm) == is_batch_norm,
          "{} with \"norm_op_kwargs\" {} is not supported; expected affine=true and track_running_stats={}",
          norm, norm_arguments.dump(), is_batch_norm);
  architecture.epsilon = get_json_field(norm_arguments, "eps", 1e-5);
  const Json activation_arguments = get_json_field(arguments, "nonlin_kwargs", Json::object());
  require(activation == "LeakyReLU" || activation == "ReLU" || activation == "GELU" || activation == "SiLU",
          "\"nonlin\" {} is not supported; expected LeakyReLU, ReLU, GELU or SiLU", activation);
  require(get_json_field<std::string>(activation_arguments, "approximate", "none") == "none",
          "\"nonlin_kwargs\" {} is not supported; expected approximate=none", activation_arguments.dump());
  if (activation == "GELU") architecture.activation = ActivationType::gelu;
  if (activation == "SiLU") architecture.activation = ActivationType::silu;
  architecture.negative_slope =
      activation == "ReLU" ? 0 : get_json_field(activation_arguments, "negative_slope", 0.01);
  require(architecture.epsilon > 0 && architecture.negative_slope >= 0 && architecture.negative_slope < 1,
          "\"eps\" is {} and \"negative_slope\" is {}; expected eps > 0 and 0 <= negative_slope < 1",
          architecture.epsilon, architecture.negative_slope);
  architecture.conv_bias = get_json_field(arguments, "conv_bias", false);
}

// Rejects any undeclared argument that is set, because ignoring it would silently build a different network.
void read_declared_arguments(const Json& arguments, Architecture& architecture) {
  Json unhandled_arguments = arguments;
  for (auto& [key, value] : architecture.arguments) {
    value = get_json_field(arguments, key, value);
    unhandled_arguments.erase(key);
  }
  for (const char* key :
       {"n_stages", "features_per_stage", "conv_op", "kernel_sizes", "strides", "n_conv_per_stage",
        "n_blocks_per_stage", "n_conv_per_stage_decoder", "conv_bias", "norm_op", "norm_op_kwargs",
        "dropout_op_kwargs", "nonlin", "nonlin_kwargs", "deep_supervision"}) {
    unhandled_arguments.erase(key);
  }
  for (const auto& [key, value] : unhandled_arguments.items()) {
    require(value.is_null() || value == false, "the network argument \"{}\": {} is not supported", key,
            value.dump());
  }
}

// Builds "arch_kwargs" from a configuration in the older plans format, which has no "architecture" key.
Json convert_legacy_keys(const Json& configuration, const std::string& class_name) {
  const Json& block_counts = get_json_member(configuration, "n_conv_per_stage_encoder");
  Json arguments{{"n_stages", block_counts.size()},
                 {"kernel_sizes", get_json_member(configuration, "conv_kernel_sizes")},
                 {"strides", get_json_member(configuration, "pool_op_kernel_sizes")},
                 {get_block_count_key(class_name), block_counts},
                 {"n_conv_per_stage_decoder", get_json_member(configuration, "n_conv_per_stage_decoder")}};
  auto feature_count = get_json_field<Index>(configuration, "UNet_base_num_features");
  for (std::size_t s = 0; s < block_counts.size(); ++s, feature_count *= 2) {
    feature_count = std::min(
        {feature_count, get_json_field<Index>(configuration, "unet_max_num_features"), kMaxFeatureCount + 1});
    arguments["features_per_stage"].push_back(feature_count);
  }
  return arguments;
}

}  // namespace

Shape get_shape_divisor(const Architecture& architecture) {
  Shape product{1, 1, 1};
  for (const Stage& stage : architecture.stages) {
    for (int axis = 0; axis < 3; ++axis) product[axis] *= stage.stride[axis];
  }
  return product;
}

Architecture read_architecture(const Json& configuration) {
  Architecture architecture{.dimension_count =
                                static_cast<int>(get_json_member(configuration, "patch_size").size())};
  const bool is_legacy = !configuration.contains("architecture") && configuration.contains("UNet_class_name");
  architecture.class_name =
      is_legacy ? read_class_name(configuration, "UNet_class_name")
                : read_class_name(get_json_member(configuration, "architecture"), "network_class_name");
  architecture.arguments = get_default_arguments(architecture.class_name);
  if (is_legacy) {
    read_stages(convert_legacy_keys(configuration, architecture.class_name), architecture);
    return architecture;
  }
  const Json& arguments = get_json_member(configuration["architecture"], "arch_kwargs");
  require(arguments.is_object(), "\"arch_kwargs\" is {:.200}; expected an object", arguments.dump());
  if (arguments.contains("n_stages") || architecture.class_name == kPlainUNet ||
      architecture.class_name == kResidualUNet) {
    read_stages(arguments, architecture);
    read_operations(arguments, architecture);
  }
  read_declared_arguments(arguments, architecture);
  return architecture;
}

Json to_json(const Architecture& architecture) {
  const int dimension_count = architecture.dimension_count;
  Json feature_counts, kernel_sizes, strides, block_counts, decoder_conv_counts = Json::array();
  for (const Stage& stage : architecture.stages) {
    feature_counts.push_back(stage.feature_count);
    kernel_sizes.push_back(get_last_axes(stage.kernel_size, dimension_count));
    strides.push_back(get_last_axes(stage.stride, dimension_count));
    block_counts.push_back(stage.encoder_block_count);
    if (&stage != &architecture.stages.back())
      decoder_conv_counts.insert(decoder_conv_counts.begin(), stage.decoder_conv_count);
  }
  const char* norm =
      architecture.norm_type == NormType::batch ? "batchnorm.BatchNorm" : "instancenorm.InstanceNorm";
  Json arguments{{"n_stages", architecture.stages.size()},
                 {"features_per_stage", feature_counts},
                 {"conv_op", fmt::format("torch.nn.modules.conv.Conv{}d", dimension_count)},
                 {"kernel_sizes", kernel_sizes},
                 {"strides", strides},
                 {get_block_count_key(architecture.class_name), block_counts},
                 {"n_conv_per_stage_decoder", decoder_conv_counts},
                 {"conv_bias", architecture.conv_bias},
                 {"norm_op", fmt::format("torch.nn.modules.{}{}d", norm, dimension_count)},
                 {"norm_op_kwargs", {{"eps", architecture.epsilon}, {"affine", true}}},
                 {"dropout_op", nullptr},
                 {"dropout_op_kwargs", nullptr},
                 {"nonlin", "torch.nn.LeakyReLU"},
                 {"nonlin_kwargs", {{"inplace", true}}}};
  if (architecture.activation != ActivationType::leaky_relu) {
    arguments["nonlin"] = architecture.activation == ActivationType::gelu ? "torch.nn.GELU" : "torch.nn.SiLU";
    arguments["nonlin_kwargs"] = Json::object();
  } else if (architecture.negative_slope != Architecture().negative_slope) {
    arguments["nonlin_kwargs"]["negative_slope"] = architecture.negative_slope;
  }
  for (const auto& [key, value] : architecture.arguments) arguments[key] = value;
  return {{"network_class_name", fmt::format("{}{}", kPythonModulePrefix, architecture.class_name)},
          {"arch_kwargs", arguments},
          {"_kw_requires_import", {"conv_op", "norm_op", "dropout_op", "nonlin"}}};
}

}  // namespace nnunet
