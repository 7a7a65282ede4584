// Registers a U-Net with ConvNeXt blocks (Liu et al. 2022) and attention at its lowest resolution, trains
// fold 0 with it, and predicts. convnext_plans.yaml selects it. usage: example_new_architecture
// convnext_plans.yaml DATASET INPUT OUTPUT [KEY=VALUE...]
#include <nnunet/architecture.h>
#include <nnunet/training.h>

#include <cstdio>

using nnunet::GraphBuilder;
using nnunet::Value;

namespace {

Value add_block(GraphBuilder& builder, const std::string& name, const Value& input,
                const nnunet::Shape& kernel, int expansion) {
  const std::int64_t channel_count = input.channel_count;
  Value value =
      builder.add_convolution(name + ".depthwise", input, channel_count, {kernel, {1, 1, 1}, channel_count});
  value = builder.add_layer_norm(name + ".norm", value);
  value = builder.add_gelu(builder.add_linear(name + ".expand", value, expansion * channel_count));
  return builder.add_sum(name, input, builder.add_linear(name + ".project", value, channel_count));
}

Value add_self_attention(GraphBuilder& builder, const std::string& name, const Value& input) {
  const Value tokens = builder.add_layer_norm(name + ".norm", input);
  const Value query = builder.add_linear(name + ".query", tokens, input.channel_count);
  const Value key = builder.add_linear(name + ".key", tokens, input.channel_count);
  const Value value = builder.add_linear(name + ".value", tokens, input.channel_count);
  return builder.add_sum(name, input, builder.add_attention(name, query, key, value, 2));
}

// The planner's stages give the feature counts, kernel sizes and strides.
void build_convnext_unet(GraphBuilder& builder, const nnunet::Architecture& architecture,
                         std::int64_t output_channel_count) {
  const std::vector<nnunet::Stage>& stages = architecture.stages;
  const auto expansion = static_cast<int>(architecture.arguments.at("expansion"));
  std::vector<Value> skips;
  Value value = builder.get_input();
  for (const nnunet::Stage& stage : stages) {
    const std::string name = "encoder." + std::to_string(skips.size());
    value = builder.add_convolution(name + ".down", value, stage.feature_count,
                                    {stage.kernel_size, stage.stride});
    value = builder.add_group_norm(name + ".norm", value, 2);
    value = add_block(builder, name + ".block", value, stage.kernel_size, expansion);
    skips.push_back(value);
  }
  value = add_self_attention(builder, "attention", value);
  for (int level = static_cast<int>(stages.size()) - 2; level >= 0; --level) {
    const std::string name = "decoder." + std::to_string(level);
    value = builder.add_transposed_convolution(name + ".up", value, stages[level].feature_count,
                                               stages[level + 1].stride);
    value = builder.add_sum(name, builder.add_group_norm(name + ".norm", value, 2), skips[level]);
    value = add_block(builder, name + ".block", value, stages[level].kernel_size, expansion);
    builder.add_output(builder.add_convolution(name + ".head", value, output_channel_count));
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 5)
    throw std::invalid_argument("usage: example_new_architecture PLANS DATASET INPUT OUTPUT [KEY=VALUE...]");
  nnunet::register_architecture("ConvNeXtUNet", build_convnext_unet, {{"expansion", 4}});

  nnunet::training::Options options;
  options.plans = argv[1];
  options.dataset = argv[2];
  options.recipe_overrides.assign(argv + 5, argv + argc);
  options.log = [](const std::string& line) { std::puts(line.c_str()); };
  nnunet::segment_files(nnunet::training::train_folds(options), argv[3], argv[4]);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
