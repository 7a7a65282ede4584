#include "backends/fused_layers.h"

#include <fmt/format.h>

#include <algorithm>

namespace nnunet {
namespace {

std::string check_common_constraints(const FusedGraph& graph, int layer_index) {
  const Layer& layer = graph.layers[layer_index];
  const std::string_view op_name = get_op_name(layer.op_type);
  if (layer.pattern == Pattern::unfused) {
    if (layer.op_type == OpType::convolution)
      return "a convolution with groups, an uneven stride, or an even kernel other than its stride";
    const bool is_fusable = std::ranges::contains(
        std::array{OpType::concatenate, OpType::instance_norm, OpType::batch_norm, OpType::leaky_relu},
        layer.op_type);
    return is_fusable ? fmt::format("{} outside a fused pattern", op_name) : std::string(op_name);
  }
  if (std::ranges::contains(graph.outputs, layer_index) && layer.pattern != Pattern::head)
    return "an output other than a final 1x1x1 or transposed convolution";
  const bool can_read_planar_input =
      layer.pattern == Pattern::convolution && layer.inputs.size() == 1 && layer.stride == Shape{1, 1, 1};
  if (std::ranges::contains(layer.inputs, 0) && !can_read_planar_input)
    return "a use of the input other than by a convolution at stride 1";
  return "";
}

}  // namespace

std::string find_unsupported_layer(const Graph& graph, const LayerCheck& check_layer) {
  const FusedGraph fused_graph = fuse_operations(graph, graph.outputs.size());
  for (int i = 0; i < std::ssize(fused_graph.layers); ++i) {
    const Layer& layer = fused_graph.layers[i];
    std::string reason = check_common_constraints(fused_graph, i);
    if (reason.empty() && check_layer) reason = check_layer(fused_graph, layer);
    if (!reason.empty()) return fmt::format("{} (at {})", reason, layer.name);
  }
  return "";
}

Convolution make_layer_convolution(const FusedGraph& graph, const Layer& layer, Index batch_size) {
  const Layer& input_layer = graph.layers[layer.inputs[0]];
  Convolution convolution{.batch_size = batch_size, .kernel = layer.kernel, .stride = layer.stride};
  if (layer.pattern != Pattern::convolution) {
    convolution.input_shape = layer.shape;
    convolution.input_channel_counts = {layer.channel_count};
    convolution.output_channel_count = input_layer.channel_count;
    convolution.is_input_planar = layer.pattern == Pattern::head;
    convolution.is_input_major = layer.op_type != OpType::transposed_convolution;
    return convolution;
  }
  convolution.input_shape = input_layer.shape;
  convolution.padding = layer.padding;
  for (const int input : layer.inputs)
    convolution.input_channel_counts.push_back(graph.layers[input].channel_count);
  convolution.output_channel_count = layer.channel_count;
  convolution.is_input_planar = input_layer.pattern == Pattern::input;
  return convolution;
}

}  // namespace nnunet
