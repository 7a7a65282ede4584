#include "architectures/unet.h"

#include <ranges>

#include "architectures/blocks.h"
#include "base/error.h"
#include "base/index.h"

namespace nnunet {
namespace {

// nnU-Net registers the encoder a second time under "decoder.encoder", and it loads with strict=True.
std::vector<std::string> list_aliases(const std::string& name) {
  std::vector<std::string> aliases = list_block_aliases(name);
  if (!name.starts_with("encoder.")) return aliases;
  const std::size_t module_alias_count = aliases.size();
  aliases.push_back("decoder." + name);
  for (std::size_t i = 0; i < module_alias_count; ++i) aliases.push_back("decoder." + aliases[i]);
  return aliases;
}

class UNetBuilder {
 public:
  UNetBuilder(GraphBuilder& builder, const Architecture& architecture)
      : builder_(builder), architecture_(architecture), stages_(architecture.stages) {
    require(stages_.size() >= 2, "a U-Net needs at least 2 stages; got {}", stages_.size());
  }

  // Both encoders return the output of each stage.
  std::vector<Value> add_plain_encoder() {
    std::vector<Value> skips;
    Value value = builder_.get_input();
    for (const Stage& stage : stages_) {
      for (int i = 0; i < stage.encoder_block_count; ++i)
        value = blocks_.add_plain_block(fmt::format("encoder.stages.{}.0.convs.{}", skips.size(), i), value,
                                        stage, i == 0 ? stage.stride : kUnitStride);
      skips.push_back(value);
    }
    return skips;
  }

  std::vector<Value> add_residual_encoder() {
    std::vector<Value> skips;
    Value value =
        blocks_.add_plain_block("encoder.stem.convs.0", builder_.get_input(), stages_[0], kUnitStride);
    for (const Stage& stage : stages_) {
      for (int i = 0; i < stage.encoder_block_count; ++i)
        value = blocks_.add_residual_block(fmt::format("encoder.stages.{}.blocks.{}", skips.size(), i), value,
                                           stage, i == 0 ? stage.stride : kUnitStride, 0);
      skips.push_back(value);
    }
    return skips;
  }

  void add_decoder(const std::vector<Value>& skips, Index output_channel_count) {
    std::vector<Value> heads;
    Value value = skips.back();
    for (std::size_t decoder_stage = 0; decoder_stage + 1 < skips.size(); ++decoder_stage) {
      const std::size_t level = skips.size() - 2 - decoder_stage;
      const Stage& stage = stages_[level];
      value = builder_.add_transposed_convolution(fmt::format("decoder.transpconvs.{}", decoder_stage), value,
                                                  stage.feature_count, stages_[level + 1].stride,
                                                  architecture_.conv_bias);
      value = builder_.add_concatenation({value, skips[level]});
      for (int i = 0; i < stage.decoder_conv_count; ++i)
        value = blocks_.add_plain_block(fmt::format("decoder.stages.{}.convs.{}", decoder_stage, i), value,
                                        stage, kUnitStride);
      heads.push_back(builder_.add_convolution(fmt::format("decoder.seg_layers.{}", decoder_stage), value,
                                               output_channel_count));
    }
    // With a stride of 1, two heads have the same shape, and the later one must come first.
    for (const Value& head : std::views::reverse(heads)) builder_.add_output(head);
    builder_.add_parameter_aliases(list_aliases);
  }

 private:
  GraphBuilder& builder_;
  const Architecture& architecture_;
  const std::vector<Stage>& stages_;
  BlockBuilder blocks_{builder_, architecture_};
};

}  // namespace

void build_plain_unet(GraphBuilder& builder, const Architecture& architecture, Index output_channel_count) {
  UNetBuilder unet(builder, architecture);
  unet.add_decoder(unet.add_plain_encoder(), output_channel_count);
}

void build_residual_unet(GraphBuilder& builder, const Architecture& architecture,
                         Index output_channel_count) {
  UNetBuilder unet(builder, architecture);
  unet.add_decoder(unet.add_residual_encoder(), output_channel_count);
}

}  // namespace nnunet
