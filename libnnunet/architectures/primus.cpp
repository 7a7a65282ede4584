#include "architectures/primus.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "architectures/blocks.h"
#include "base/error.h"
#include "tensor/shape.h"

namespace nnunet {
namespace {

constexpr int kLevelCount = 4;  // of the tokenizer; each level after the first halves the resolution
constexpr Index kTokenSize = 8, kMaxDepth = 64, kMaxWidth = 4096;
constexpr Shape kHalvingStride{2, 2, 2};
constexpr float kInitialStandardDeviation = 0.02F;

std::string get_level_argument_name(int level) { return fmt::format("tokenizer_channels_{}", level); }

std::string get_level_module_name(int level) {
  return level == 0 ? "down_projection.stem.blocks.0"
                    : fmt::format("down_projection.stages.{}.blocks.0", level - 1);
}

// Parameters are declared in PyTorch's order within each top-level module, which the optimizer state depends
// on.
class PrimusBuilder {
 public:
  PrimusBuilder(GraphBuilder& builder, const Architecture& architecture)
      : builder_(builder), architecture_(architecture) {}

  // The tokens are the sum of one projection of each level.
  Value add_tokenizer() {
    std::vector<Value> levels;
    Value value = builder_.get_input();
    for (int level = 0; level < kLevelCount; ++level) {
      const Stage stage{get_integer_argument(get_level_argument_name(level), kMaxWidth), {3, 3, 3}};
      value = BlockBuilder{builder_, {.conv_bias = level == 0}}.add_residual_block(
          get_level_module_name(level), value, stage, level == 0 ? kUnitStride : kHalvingStride, 1);
      levels.push_back(value);
    }
    builder_.add_parameter_aliases(list_block_aliases);
    Value tokens = builder_.add_convolution("down_projection.final_proj", value, width_);
    std::vector<Value> projections;
    for (int level = 0; level + 1 < kLevelCount; ++level) {
      const Index size = kTokenSize >> level;
      projections.push_back(
          builder_.add_convolution(fmt::format("down_projection.proj_to_tokens.{}", level), levels[level],
                                   width_, {.kernel = {size, size, size}, .stride = {size, size, size}}));
    }
    for (int level = 0; level + 1 < kLevelCount; ++level) {
      const std::string name = fmt::format("down_projection.scale_proj_to_tokens.{}", level);
      tokens = builder_.add_sum(
          name, tokens,
          builder_.add_scale(projections[level], builder_.add_parameter(name, {}, {.initial_value = 1e-5F})));
    }
    return tokens;
  }

  Value add_transformer(Value tokens) {
    builder_.add_parameter("mask_token", {1, 1, width_}, {.is_trained = false});  // only for pretraining
    tokens = builder_.add_position_embedding(
        tokens, builder_.add_parameter("eva.pos_embed", {1, compute_voxel_count(tokens.shape), width_},
                                       {.initial_standard_deviation = kInitialStandardDeviation}));
    for (Index block = 0; block < depth_; ++block) tokens = add_block(block, tokens);
    return builder_.add_layer_norm("eva.norm", tokens);
  }

  // The widths fall geometrically towards twice the output's, in multiples of 8.
  Value add_decoder(Value value, Index output_channel_count) {
    const auto width = static_cast<double>(width_);
    for (int i = 0; i < 2; ++i) {
      const double ideal_width =
          width / std::pow(width / static_cast<double>(2 * output_channel_count), (i + 1) / 3.0);
      const std::string name = fmt::format("up_projection.decode.{}", i);
      value = builder_.add_transposed_convolution(
          name + ".0", value, 8 * std::max(1L, std::lround((ideal_width + 1e-6) / 8)), kHalvingStride);
      value = builder_.add_gelu(builder_.add_layer_norm(name + ".1", value, {.epsilon = 1e-6}));
    }
    return builder_.add_transposed_convolution("up_projection.decode.2", value, output_channel_count,
                                               kHalvingStride);
  }

 private:
  Index get_integer_argument(const std::string& name, Index max_value) const {
    const double value = architecture_.arguments.at(name);
    require(value >= 1 && value <= static_cast<double>(max_value) && value == std::floor(value),
            "\"{}\" is {}; expected a whole number from 1 to {}", name, value, max_value);
    return static_cast<Index>(value);
  }

  Value add_block(Index block, Value tokens) {
    const std::string name = fmt::format("eva.blocks.{}.", block);
    const double drop_rate = architecture_.arguments.at("drop_path_rate") * static_cast<double>(block) /
                             static_cast<double>(std::max<Index>(depth_ - 1, 1));
    const auto add_projection = [&](const char* module_name, const Value& input, Index channel_count,
                                    bool has_bias = true) {
      return builder_.add_linear(name + module_name, input, channel_count,
                                 {has_bias, kInitialStandardDeviation});
    };
    // The last projection of a branch starts smaller in deeper blocks.
    const auto add_branch_end = [&](const std::string& branch_name, const char* projection_name, Value value,
                                    ParameterId factor) {
      value = builder_.add_linear(
          branch_name + projection_name, builder_.add_layer_norm(branch_name + ".norm", value), width_,
          {.initial_standard_deviation =
               kInitialStandardDeviation / std::sqrt(2 * static_cast<float>(block + 1))});
      return builder_.add_sum(branch_name, tokens,
                              builder_.add_drop_path(builder_.add_scale(value, factor), drop_rate));
    };
    const ParameterId attention_factor =
                          builder_.add_parameter(name + "gamma_1", {width_}, {.initial_value = 0.1F}),
                      mlp_factor =
                          builder_.add_parameter(name + "gamma_2", {width_}, {.initial_value = 0.1F});

    Value normalized = builder_.add_layer_norm(name + "norm1", tokens);
    const Value query = builder_.add_rotary_embedding(add_projection("attn.q_proj", normalized, width_),
                                                      head_count_),
                key = builder_.add_rotary_embedding(add_projection("attn.k_proj", normalized, width_, false),
                                                    head_count_),
                value = add_projection("attn.v_proj", normalized, width_);
    tokens = add_branch_end(name + "attn", ".proj",
                            builder_.add_attention(name + "attn", query, key, value, head_count_),
                            attention_factor);

    normalized = builder_.add_layer_norm(name + "norm2", tokens);
    const Value gate = builder_.add_silu(add_projection("mlp.fc1_g", normalized, 8 * width_ / 3)),
                hidden = add_projection("mlp.fc1_x", normalized, 8 * width_ / 3);
    return add_branch_end(name + "mlp", ".fc2", builder_.add_product(name + "mlp", gate, hidden), mlp_factor);
  }

  GraphBuilder& builder_;
  const Architecture& architecture_;
  Index width_ = get_integer_argument("embed_dim", kMaxWidth),
        depth_ = get_integer_argument("eva_depth", kMaxDepth),
        head_count_ = get_integer_argument("eva_numheads", kMaxWidth);
};

}  // namespace

Architecture make_primus_architecture(const std::string& size) {
  const std::map<std::string, std::array<double, 3>> sizes{
      {"S", {396, 12, 6}}, {"B", {792, 12, 12}}, {"M", {864, 16, 12}}, {"L", {1056, 24, 16}}};
  const auto [width, depth, head_count] = sizes.at(size);
  Architecture architecture{
      .class_name = kPrimus,
      .arguments = {
          {"embed_dim", width}, {"eva_depth", depth}, {"eva_numheads", head_count}, {"drop_path_rate", 0.2}}};
  for (int level = 0; const double channel_count : {32, 64, 256, 1024})
    architecture.arguments[get_level_argument_name(level++)] = channel_count;
  return architecture;
}

void infer_primus_sizes(
    Architecture& architecture,
    const std::function<std::optional<std::vector<Index>>(const std::string& name)>& find_tensor_shape) {
  const auto infer_from_length = [&](const std::string& argument_name, const std::string& tensor_name) {
    if (const auto shape = find_tensor_shape(tensor_name); shape && shape->size() == 1)
      architecture.arguments[argument_name] = static_cast<double>(shape->front());
  };
  infer_from_length("embed_dim", "eva.norm.weight");
  for (int level = 0; level < kLevelCount; ++level)
    infer_from_length(get_level_argument_name(level), get_level_module_name(level) + ".conv1.norm.weight");
  for (int depth = 1; find_tensor_shape(fmt::format("eva.blocks.{}.gamma_1", depth - 1)); ++depth)
    architecture.arguments["eva_depth"] = depth;
}

void build_primus(GraphBuilder& builder, const Architecture& architecture, Index output_channel_count) {
  const Shape patch_size = builder.get_input().shape;
  require(std::ranges::all_of(patch_size, [](Index size) { return size % kTokenSize == 0; }),
          "\"patch_size\" is {}; expected 3 multiples of {}", patch_size, kTokenSize);
  PrimusBuilder primus(builder, architecture);
  builder.add_output(
      primus.add_decoder(primus.add_transformer(primus.add_tokenizer()), output_channel_count));
}

}  // namespace nnunet
