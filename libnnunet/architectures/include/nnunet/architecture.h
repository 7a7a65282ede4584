// Registers network architectures under the names that plans use. It needs C++17.
#pragma once

#include <nnunet/graph_builder.h>

#include <map>

namespace nnunet {

enum class NormType : std::uint8_t { instance, batch };
enum class ActivationType : std::uint8_t { leaky_relu, gelu, silu };

// One resolution level. In a 2D network, the z entries are 1.
struct Stage {
  std::int64_t feature_count = 0;
  Shape kernel_size{};
  Shape stride{};
  int encoder_block_count = 2;  // convolutions, or residual blocks if the encoder is residual
  int decoder_conv_count = 2;   // at this stage's resolution; the last stage has none
};

// The "architecture" of one configuration of the plans.
struct Architecture {
  std::string class_name = "PlainConvUNet";  // "network_class_name" without its Python module
  int dimension_count = 3;
  std::vector<Stage> stages;  // highest resolution first; empty if "arch_kwargs" has no "n_stages"
  bool conv_bias = true;
  NormType norm_type = NormType::instance;
  ActivationType activation = ActivationType::leaky_relu;
  double epsilon = 1e-5;
  double negative_slope = 0.01;             // of the leaky ReLU
  std::map<std::string, double> arguments;  // those declared in register_architecture
};

// Emits the operations from `builder.get_input()` to outputs that have `output_channel_count` channels.
using ArchitectureBuilder = std::function<void(GraphBuilder& builder, const Architecture& architecture,
                                               std::int64_t output_channel_count)>;

// Makes plans whose "network_class_name" is `class_name` usable in this process. `default_arguments` declares
// the numeric keys that their "arch_kwargs" may add to nnU-Net's. Throws if the name is already registered.
[[gnu::visibility("default")]] void register_architecture(
    const std::string& class_name, ArchitectureBuilder build,
    std::map<std::string, double> default_arguments = {});

}  // namespace nnunet
