#include "architectures/blocks.h"

#include <utility>

#include "base/index.h"

namespace nnunet {

std::vector<std::string> list_block_aliases(const std::string& name) {
  std::vector<std::string> aliases;
  for (const auto& [module_name, alias] :
       {std::pair<std::string_view, std::string_view>{".conv.", ".all_modules.0."},
        {".norm.", ".all_modules.1."}}) {
    if (const auto position = name.rfind(module_name); position != std::string::npos)
      aliases.push_back(std::string(name).replace(position, module_name.size(), alias));
  }
  return aliases;
}

Value BlockBuilder::add_convolution_with_norm(const std::string& name, const Value& input,
                                              Index channel_count, const ConvolutionOptions& options,
                                              float initial_norm_weight) const {
  const Value value = builder.add_convolution(name + ".conv", input, channel_count, options);
  const NormOptions norm_options{.epsilon = architecture.epsilon, .initial_weight = initial_norm_weight};
  return architecture.norm_type == NormType::batch
             ? builder.add_batch_norm(name + ".norm", value, norm_options)
             : builder.add_instance_norm(name + ".norm", value, norm_options);
}

Value BlockBuilder::add_activation(const Value& input) const {
  switch (architecture.activation) {
    case ActivationType::leaky_relu:
      return builder.add_leaky_relu(input, architecture.negative_slope);
    case ActivationType::gelu:
      return builder.add_gelu(input);
    case ActivationType::silu:
      return builder.add_silu(input);
  }
  std::unreachable();
}

Value BlockBuilder::add_plain_block(const std::string& name, const Value& input, const Stage& stage,
                                    const Shape& stride) const {
  return add_activation(add_convolution_with_norm(
      name, input, stage.feature_count,
      {.kernel = stage.kernel_size, .stride = stride, .has_bias = architecture.conv_bias}));
}

Value BlockBuilder::add_residual_block(const std::string& name, const Value& input, const Stage& stage,
                                       const Shape& stride, float initial_norm_weight) const {
  const Value main_branch = add_convolution_with_norm(
      name + ".conv2", add_plain_block(name + ".conv1", input, stage, stride), stage.feature_count,
      {.kernel = stage.kernel_size, .has_bias = architecture.conv_bias}, initial_norm_weight);
  const bool has_pooling = stride != kUnitStride;
  Value shortcut = has_pooling ? builder.add_average_pool(name + ".skip.0", input, stride) : input;
  if (input.channel_count != stage.feature_count)
    shortcut = add_convolution_with_norm(name + (has_pooling ? ".skip.1" : ".skip.0"), shortcut,
                                         stage.feature_count, {.has_bias = false});
  return add_activation(builder.add_sum(name, main_branch, shortcut));
}

}  // namespace nnunet
