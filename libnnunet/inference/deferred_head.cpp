#include "inference/deferred_head.h"

namespace nnunet {

Index get_head_feature_count(const Graph& network) {
  const Node& head = network.nodes[network.outputs[0]];
  const bool is_pointwise = (head.type == OpType::convolution || head.type == OpType::linear) &&
                            head.group_count == 1 && head.kernel == Shape{1, 1, 1} &&
                            head.stride == Shape{1, 1, 1};
  return is_pointwise ? network.nodes[head.inputs[0]].channel_count : 0;
}

Graph make_feature_network(const Graph& network) {
  const Index feature_count = get_head_feature_count(network);
  Graph feature_network = network;
  feature_network.outputs.resize(1);
  Node& head = feature_network.nodes[network.outputs[0]];
  std::vector<Index> weight_shape = network.parameters[head.weight].shape;
  weight_shape[0] = head.channel_count = feature_count;
  head.weight = feature_network.add_parameter({.shape = weight_shape});
  head.bias = feature_network.add_parameter({.shape = {feature_count}});
  return feature_network;
}

Buffer<float> split_off_head(const Graph& network, Index fold, Index fold_count,
                             std::span<const float> weights, std::vector<float>& deferred_head_weights) {
  const Node& head = network.nodes[network.outputs[0]];
  const Index feature_count = get_head_feature_count(network), class_count = head.channel_count;
  const float fold_weight = 1 / static_cast<float>(fold_count);
  deferred_head_weights.resize((fold_count * feature_count + 1) * class_count);
  for (Index c = 0; c < class_count; ++c) {
    if (head.bias != kNoIndex)
      deferred_head_weights[fold_count * feature_count * class_count + c] +=
          fold_weight * weights[network.parameters[head.bias].offset + c];
    for (Index f = 0; f < feature_count; ++f)
      deferred_head_weights[(fold * feature_count + f) * class_count + c] =
          fold_weight * weights[network.parameters[head.weight].offset + c * feature_count + f];
  }
  Buffer<float> feature_weights(network.weight_count + (feature_count + 1) * feature_count);
  std::fill(std::ranges::copy(weights, feature_weights.begin()).out, feature_weights.end(), 0);
  for (Index f = 0; f < feature_count; ++f) feature_weights[network.weight_count + f * feature_count + f] = 1;
  return feature_weights;
}

}  // namespace nnunet
