// nnU-Net's convolutional blocks, with the parameter names of its checkpoints.
#pragma once

#include <nnunet/architecture.h>

namespace nnunet {

inline constexpr Shape kUnitStride{1, 1, 1};

// nnU-Net registers a block's convolution and norm a second time under "all_modules".
std::vector<std::string> list_block_aliases(const std::string& name);

// `architecture` supplies the norm, the activation and `conv_bias`.
struct BlockBuilder {
  GraphBuilder& builder;
  const Architecture& architecture;

  Value add_plain_block(const std::string& name, const Value& input, const Stage& stage,
                        const Shape& stride) const;
  // `initial_norm_weight` is that of the norm before the sum.
  Value add_residual_block(const std::string& name, const Value& input, const Stage& stage,
                           const Shape& stride, float initial_norm_weight) const;

 private:
  Value add_convolution_with_norm(const std::string& name, const Value& input, std::int64_t channel_count,
                                  const ConvolutionOptions& options, float initial_norm_weight = 1) const;
  Value add_activation(const Value& input) const;
};

}  // namespace nnunet
