// Fusion groups a graph's operations into layers: the patterns that a back end can run as fused kernels.
#pragma once

#include "graph/graph.h"

namespace nnunet {

enum class Pattern : std::uint8_t {
  input,
  // [concatenate] -> convolution -> [instance or batch norm -> [leaky ReLU]]. The convolution has one group,
  // its kernel is odd or equals its stride, and its stride divides its input's shape. A linear layer counts
  // as a 1x1x1 convolution.
  convolution,
  transposed_convolution,
  head,  // a 1x1x1 or transposed convolution whose result is an output, and is used nowhere else
  average_pool,
  sum,  // add -> [leaky ReLU]
  // Layer norm, GELU, SiLU, sigmoid, multiply, an embedding, or [scale] -> [drop path]. Each voxel's result
  // depends only on that voxel.
  voxelwise,
  attention,
  unfused,  // any other single operation
};

struct Layer {
  Pattern pattern = Pattern::input;
  OpType op_type = OpType::input;  // of the main operation
  std::string name;
  std::vector<int> inputs;     // indices of earlier layers; a convolution concatenates them
  std::vector<int> consumers;  // ascending, with one entry for each use
  Index channel_count = 0;
  Shape shape{};
  Shape kernel{1, 1, 1}, stride{1, 1, 1}, padding{};
  Index head_count = 1;
  double epsilon = 0, drop_rate = 0;
  int drop_path_node = kNoIndex;  // index into Graph::nodes
  float negative_slope = 1;       // 1 without an activation
  // Indices into Graph::parameters.
  int weight = kNoIndex, bias = kNoIndex;
  int norm_weight = kNoIndex, norm_bias = kNoIndex, running_mean = kNoIndex, running_variance = kNoIndex;

  bool has_norm() const { return norm_weight != kNoIndex; }
  bool has_batch_norm() const { return running_mean != kNoIndex; }
  bool has_convolution() const {
    return pattern == Pattern::convolution || pattern == Pattern::transposed_convolution ||
           pattern == Pattern::head;
  }
  std::vector<int> list_parameters() const;
};

struct FusedGraph {
  std::vector<Layer> layers;  // in execution order; layers[0] is the input
  std::vector<int> outputs;   // layer indices, highest resolution first
  std::vector<Parameter> parameters;
};

// Includes only the operations that the first `output_count` outputs depend on.
FusedGraph fuse_operations(const Graph& graph, std::size_t output_count);

}  // namespace nnunet
