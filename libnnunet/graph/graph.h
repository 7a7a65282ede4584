// A network as a graph of operations over one flat array of weights. Every value is a (sample, channel, z, y,
// x) tensor. GraphBuilder (nnunet/graph_builder.h) constructs graphs, and defines each operation.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "platform/buffer.h"
#include "tensor/shape.h"

namespace nnunet {

// A tensor within the flat weight array, in PyTorch's memory layout.
struct Parameter {
  enum class Initializer : std::uint8_t { he_normal, normal, constant };

  std::string name;
  std::vector<Index> shape;
  Index offset = 0, size = 0;
  Initializer initializer = Initializer::constant;
  float initial_value = 0;           // the constant, or the standard deviation of Initializer::normal
  bool is_buffer = false;            // state that the optimizer does not update, such as a running mean
  std::vector<std::string> aliases;  // further keys under which checkpoints store it
};

inline constexpr int kNoIndex = -1;

enum class OpType : std::uint8_t {
  input,
  convolution,
  transposed_convolution,
  linear,
  average_pool,
  max_pool,
  concatenate,
  add,
  multiply,
  instance_norm,
  batch_norm,
  group_norm,
  layer_norm,
  leaky_relu,
  gelu,
  silu,
  sigmoid,
  attention,
  scale,
  position_embedding,
  rotary_embedding,
  drop_path,
};

std::string_view get_op_name(OpType type);

struct Node {
  OpType type = OpType::input;
  std::string name;
  std::vector<int> inputs;  // indices of earlier nodes
  Index channel_count = 0;  // of the output, like `shape`
  Shape shape{};
  Shape kernel{1, 1, 1}, stride{1, 1, 1}, padding{};
  Index group_count = 1;  // of a convolution or a group norm; otherwise the head count
  double epsilon = 0, negative_slope = 0, drop_rate = 0;
  // Indices into Graph::parameters.
  int weight = kNoIndex, bias = kNoIndex, running_mean = kNoIndex, running_variance = kNoIndex;

  std::vector<int> list_parameters() const;
  Index get_element_count() const { return channel_count * compute_voxel_count(shape); }  // per sample
};

// The angle by which a rotary embedding turns the channel pair `pair_index` of a head is the voxel's
// coordinate on `axis` times `frequency`.
struct Rotation {
  int axis = 0;
  double frequency = 0;
};
Rotation get_rotation(Index head_channel_count, Index pair_index);

struct Graph {
  int dimension_count = 3;
  std::vector<Node> nodes;   // in execution order; nodes[0] is the input
  std::vector<int> outputs;  // the nodes that hold logits, highest resolution first
  std::vector<Parameter> parameters;
  Index weight_count = 0;

  const Shape& get_patch_size() const { return nodes[0].shape; }
  Index get_input_channel_count() const { return nodes[0].channel_count; }
  Index get_output_channel_count() const { return nodes[outputs[0]].channel_count; }

  // Per axis, the patch size divided by the size of `outputs[output_index]`.
  Shape get_downsample_factor(std::size_t output_index) const;

  // For each node, whether any of the first `output_count` outputs depends on it.
  std::vector<bool> find_required_nodes(std::size_t output_count) const;

  // Sets the `offset` and `size` of `parameter`, appends it, and returns its index.
  int add_parameter(Parameter parameter);

  Buffer<float> make_initial_weights(std::uint64_t seed) const;
};

}  // namespace nnunet
