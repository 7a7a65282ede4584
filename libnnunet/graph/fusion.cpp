#include "graph/fusion.h"

#include <algorithm>
#include <set>

namespace nnunet {
namespace {

class GraphFuser {
 public:
  GraphFuser(const Graph& graph, std::size_t output_count)
      : graph_(graph),
        outputs_(std::span(graph.outputs).first(output_count)),
        is_required_(graph.find_required_nodes(output_count)),
        consumers_(graph.nodes.size()),
        layer_indices_(graph.nodes.size(), kNoIndex) {
    for (int i = 0; i < std::ssize(graph.nodes); ++i) {
      if (!is_required_[i]) continue;
      for (const int input : graph.nodes[i].inputs) consumers_[input].push_back(i);
    }
  }

  FusedGraph fuse() {
    FusedGraph fused_graph{.parameters = graph_.parameters};
    for (int i = 0; i < std::ssize(graph_.nodes); ++i) {
      if (!is_required_[i] || layer_indices_[i] != kNoIndex || is_fused_concatenation(i)) continue;
      const auto layer_index = static_cast<int>(fused_graph.layers.size());
      fused_graph.layers.push_back(make_layer(i, layer_index));
      for (const int input : fused_graph.layers.back().inputs)
        fused_graph.layers[input].consumers.push_back(layer_index);
    }
    for (const int output : outputs_) fused_graph.outputs.push_back(layer_indices_[output]);
    return fused_graph;
  }

 private:
  // Returns the only consumer of `node_index`. Returns kNoIndex if the node's result is also needed
  // elsewhere.
  int find_only_consumer(int node_index) const {
    return consumers_[node_index].size() == 1 && !std::ranges::contains(outputs_, node_index)
               ? consumers_[node_index][0]
               : kNoIndex;
  }

  Pattern match_pattern(int node_index) const {
    const Node& node = graph_.nodes[node_index];
    switch (node.type) {
      case OpType::input:
        return Pattern::input;
      case OpType::convolution:
      case OpType::linear:
        return match_convolution(node_index);
      case OpType::transposed_convolution:
        return consumers_[node_index].empty() ? Pattern::head : Pattern::transposed_convolution;
      case OpType::average_pool:
        return Pattern::average_pool;
      case OpType::add:
        return Pattern::sum;
      case OpType::layer_norm:
      case OpType::gelu:
      case OpType::silu:
      case OpType::sigmoid:
      case OpType::multiply:
      case OpType::scale:
      case OpType::position_embedding:
      case OpType::rotary_embedding:
      case OpType::drop_path:
        return Pattern::voxelwise;
      case OpType::attention:
        return Pattern::attention;
      default:
        return Pattern::unfused;
    }
  }

  Pattern match_convolution(int node_index) const {
    const Node& node = graph_.nodes[node_index];
    const Shape& input_shape = graph_.nodes[node.inputs[0]].shape;
    for (int axis = 0; axis < 3; ++axis) {
      const bool is_kernel_supported = node.kernel[axis] % 2 == 1 || node.kernel[axis] == node.stride[axis];
      if (node.group_count != 1 || !is_kernel_supported || input_shape[axis] % node.stride[axis] != 0)
        return Pattern::unfused;
    }
    const bool is_pointwise = node.kernel == Shape{1, 1, 1} && node.stride == Shape{1, 1, 1};
    return is_pointwise && consumers_[node_index].empty() ? Pattern::head : Pattern::convolution;
  }

  // The inputs must be distinct, because one kernel writes all of their gradients.
  bool is_fused_concatenation(int node_index) const {
    const Node& node = graph_.nodes[node_index];
    const int consumer = find_only_consumer(node_index);
    return node.type == OpType::concatenate && consumer != kNoIndex &&
           match_pattern(consumer) == Pattern::convolution &&
           std::set(std::from_range, node.inputs).size() == node.inputs.size();
  }

  // If the only consumer of `last_node` has one of `types`, assigns it to the same layer, makes it
  // `last_node` and returns it.
  const Node* fuse_consumer(int& last_node, std::initializer_list<OpType> types) {
    const int consumer = find_only_consumer(last_node);
    if (consumer == kNoIndex || !std::ranges::contains(types, graph_.nodes[consumer].type)) return nullptr;
    layer_indices_[consumer] = layer_indices_[last_node];
    last_node = consumer;
    return &graph_.nodes[consumer];
  }

  Layer make_layer(int node_index, int layer_index) {
    const Node& node = graph_.nodes[node_index];
    layer_indices_[node_index] = layer_index;
    Layer layer{.pattern = match_pattern(node_index),
                .op_type = node.type,
                .name = node.name,
                .channel_count = node.channel_count,
                .shape = node.shape,
                .kernel = node.kernel,
                .stride = node.stride,
                .padding = node.padding,
                .head_count = node.group_count,
                .epsilon = node.epsilon,
                .weight = node.weight,
                .bias = node.bias,
                .running_mean = node.running_mean,
                .running_variance = node.running_variance};
    const bool has_concatenation = node.inputs.size() == 1 && is_fused_concatenation(node.inputs[0]);
    for (const int input : has_concatenation ? graph_.nodes[node.inputs[0]].inputs : node.inputs)
      layer.inputs.push_back(layer_indices_[input]);

    int last_node = node_index;
    if (layer.pattern == Pattern::convolution) {
      if (const Node* norm = fuse_consumer(last_node, {OpType::instance_norm, OpType::batch_norm})) {
        layer.name = get_common_module(node.name, norm->name);
        layer.epsilon = norm->epsilon;
        layer.norm_weight = norm->weight;
        layer.norm_bias = norm->bias;
        layer.running_mean = norm->running_mean;
        layer.running_variance = norm->running_variance;
      }
    }
    if (layer.has_norm() || layer.pattern == Pattern::sum) {
      if (const Node* activation = fuse_consumer(last_node, {OpType::leaky_relu}))
        layer.negative_slope = static_cast<float>(activation->negative_slope);
    }
    if (node.type == OpType::scale) fuse_consumer(last_node, {OpType::drop_path});
    if (graph_.nodes[last_node].type == OpType::drop_path) {
      layer.drop_rate = graph_.nodes[last_node].drop_rate;
      layer.drop_path_node = last_node;
    }
    return layer;
  }

  // Returns "block" for "block.conv" and "block.norm". Otherwise returns `first_name`.
  static std::string get_common_module(const std::string& first_name, const std::string& second_name) {
    const std::string module_name = first_name.substr(0, first_name.rfind('.'));
    return second_name.starts_with(module_name + ".") ? module_name : first_name;
  }

  const Graph& graph_;
  std::span<const int> outputs_;
  std::vector<bool> is_required_;
  std::vector<std::vector<int>> consumers_;  // indexed by node, like layer_indices_
  std::vector<int> layer_indices_;
};

}  // namespace

std::vector<int> Layer::list_parameters() const {
  std::vector indices{weight, bias, norm_weight, norm_bias, running_mean, running_variance};
  std::erase(indices, kNoIndex);
  return indices;
}

FusedGraph fuse_operations(const Graph& graph, std::size_t output_count) {
  return GraphFuser(graph, output_count).fuse();
}

}  // namespace nnunet
