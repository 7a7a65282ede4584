// Shape inference and parameter creation for each operation.
#include <fmt/ranges.h>
#include <nnunet/graph_builder.h>

#include <algorithm>

#include "base/error.h"
#include "graph/graph.h"

namespace nnunet {
namespace {

constexpr Index kMaxChannelCount = 1 << 16, kMaxKernelSize = 64;

// Returns a node with the channel count and shape of its first input. An empty `name` is derived from that
// input.
Node make_node(const Graph& graph, OpType type, const std::string& name, const std::vector<Value>& inputs) {
  require(!inputs.empty(), "{} {:?} has no inputs", get_op_name(type), name);
  Node node{.type = type, .name = name};
  for (const Value& input : inputs) {
    require(input.node_index >= 0 && input.node_index < std::ssize(graph.nodes),
            "{} {:?}: an input has node_index {}, which this builder did not return", get_op_name(type), name,
            input.node_index);
    node.inputs.push_back(input.node_index);
  }
  const Node& first_input = graph.nodes[node.inputs[0]];
  if (name.empty()) node.name = first_input.name;
  node.channel_count = first_input.channel_count;
  node.shape = first_input.shape;
  return node;
}

Value append_node(Graph& graph, Node node) {
  compute_element_count(node.shape);  // throws if the shape is past the limit
  const Value value{static_cast<int>(graph.nodes.size()), node.channel_count, node.shape};
  graph.nodes.push_back(std::move(node));
  return value;
}

Shape validate_kernel(const Graph& graph, const Node& node, Shape sizes) {
  if (graph.dimension_count == 2) sizes[0] = 1;
  require(std::ranges::min(sizes) >= 1 && std::ranges::max(sizes) <= kMaxKernelSize,
          "{} {:?} has the kernel, stride or window {}; expected 1 to {} on each axis",
          get_op_name(node.type), node.name, sizes, kMaxKernelSize);
  return sizes;
}

void check_groups_divide(const Node& node, Index channel_count) {
  require(node.group_count >= 1 && channel_count % node.group_count == 0,
          "{} {:?}: {} groups or heads do not divide {} channels", get_op_name(node.type), node.name,
          node.group_count, channel_count);
}

void check_shapes_equal(const Node& node, const Node& first, const Node& second,
                        bool should_compare_channels) {
  require(first.shape == second.shape &&
              (!should_compare_channels || first.channel_count == second.channel_count),
          "{} {:?}: its inputs differ: {} channels of shape {}, and {} channels of shape {}",
          get_op_name(node.type), node.name, first.channel_count, first.shape, second.channel_count,
          second.shape);
}

int add_node_parameter(Graph& graph, const Node& node, const char* suffix, Parameter parameter) {
  parameter.name = node.name + suffix;
  if (parameter.shape.empty()) parameter.shape = {node.channel_count};
  return graph.add_parameter(std::move(parameter));
}

// `matrix_shape` is the weight's shape without the kernel axes.
Value append_weighted_node(Graph& graph, Node node, Index channel_count, std::vector<Index> matrix_shape,
                           bool has_bias) {
  require(channel_count >= 1 && channel_count <= kMaxChannelCount,
          "{} {:?} has {} channels; expected 1 to {}", get_op_name(node.type), node.name, channel_count,
          kMaxChannelCount);
  node.channel_count = channel_count;
  if (node.type != OpType::linear)
    matrix_shape.append_range(std::span(node.kernel).last(graph.dimension_count));
  node.weight = add_node_parameter(
      graph, node, ".weight",
      {.shape = std::move(matrix_shape), .initializer = Parameter::Initializer::he_normal});
  if (has_bias) node.bias = add_node_parameter(graph, node, ".bias", {});
  return append_node(graph, std::move(node));
}

Value append_pool(Graph& graph, Node node, const Shape& window) {
  node.kernel = node.stride = validate_kernel(graph, node, window);
  const Shape input_shape = node.shape;
  for (int axis = 0; axis < 3; ++axis) {
    require(input_shape[axis] % node.stride[axis] == 0,
            "{} {:?}: the window {} does not divide the input shape {}", get_op_name(node.type), node.name,
            node.stride, input_shape);
    node.shape[axis] /= node.stride[axis];
  }
  return append_node(graph, std::move(node));
}

Value append_elementwise(Graph& graph, Node node) {
  check_shapes_equal(node, graph.nodes[node.inputs[0]], graph.nodes[node.inputs[1]], true);
  return append_node(graph, std::move(node));
}

Value append_norm(Graph& graph, Node node, const NormOptions& options) {
  require(options.epsilon > 0, "{} {:?} has epsilon {}; expected above 0", get_op_name(node.type), node.name,
          options.epsilon);
  node.epsilon = options.epsilon;
  node.weight = add_node_parameter(graph, node, ".weight", {.initial_value = options.initial_weight});
  node.bias = add_node_parameter(graph, node, ".bias", {});
  if (node.type == OpType::batch_norm) {
    node.running_mean = add_node_parameter(graph, node, ".running_mean", {.is_buffer = true});
    node.running_variance =
        add_node_parameter(graph, node, ".running_var", {.initial_value = 1, .is_buffer = true});
  }
  return append_node(graph, std::move(node));
}

// Does nothing if `standard_deviation` is 0.
void set_normal_initializer(Parameter& parameter, float standard_deviation) {
  if (standard_deviation <= 0) return;
  parameter.initializer = Parameter::Initializer::normal;
  parameter.initial_value = standard_deviation;
}

// The node takes the name of its parameter, which must have one of `expected_shapes`.
Value append_node_with_parameter(Graph& graph, Node node, ParameterId id,
                                 const std::vector<std::vector<Index>>& expected_shapes) {
  require(
      id.index >= 0 && id.index < std::ssize(graph.parameters) &&
          std::ranges::none_of(
              graph.nodes,
              [&](const Node& other) { return std::ranges::contains(other.list_parameters(), id.index); }),
      "the {} after {:?} has the parameter index {}; expected an unused result of add_parameter",
      get_op_name(node.type), node.name, id.index);
  const Parameter& parameter = graph.parameters[id.index];
  require(std::ranges::contains(expected_shapes, parameter.shape), "{} {:?} has shape {}; expected {}",
          get_op_name(node.type), parameter.name, parameter.shape, fmt::join(expected_shapes, " or "));
  node.name = parameter.name;
  node.weight = id.index;
  return append_node(graph, std::move(node));
}

}  // namespace

Value GraphBuilder::get_input() const {
  return {0, graph_.get_input_channel_count(), graph_.get_patch_size()};
}

Value GraphBuilder::add_convolution(const std::string& name, const Value& input, Index channel_count,
                                    const ConvolutionOptions& options) {
  Node node = make_node(graph_, OpType::convolution, name, {input});
  node.kernel = validate_kernel(graph_, node, options.kernel);
  node.stride = validate_kernel(graph_, node, options.stride);
  node.group_count = options.group_count;
  check_groups_divide(node, node.channel_count);
  check_groups_divide(node, channel_count);
  const Shape input_shape = node.shape;
  for (int axis = 0; axis < 3; ++axis) {
    node.padding[axis] = node.kernel[axis] % 2 == 1 ? node.kernel[axis] / 2 : 0;
    const Index padded_size = input_shape[axis] + 2 * node.padding[axis];
    require(padded_size >= node.kernel[axis], "convolution {:?}: the kernel {} exceeds the input shape {}",
            name, node.kernel, input_shape);
    node.shape[axis] = (padded_size - node.kernel[axis]) / node.stride[axis] + 1;
  }
  const Index group_channel_count = node.channel_count / node.group_count;
  return append_weighted_node(graph_, std::move(node), channel_count, {channel_count, group_channel_count},
                              options.has_bias);
}

Value GraphBuilder::add_transposed_convolution(const std::string& name, const Value& input,
                                               Index channel_count, const Shape& stride, bool has_bias) {
  Node node = make_node(graph_, OpType::transposed_convolution, name, {input});
  node.kernel = node.stride = validate_kernel(graph_, node, stride);
  for (int axis = 0; axis < 3; ++axis) node.shape[axis] *= node.stride[axis];
  const Index input_channel_count = node.channel_count;
  return append_weighted_node(graph_, std::move(node), channel_count, {input_channel_count, channel_count},
                              has_bias);
}

Value GraphBuilder::add_linear(const std::string& name, const Value& input, Index channel_count,
                               const LinearOptions& options) {
  Node node = make_node(graph_, OpType::linear, name, {input});
  const Index input_channel_count = node.channel_count;
  const Value value = append_weighted_node(graph_, std::move(node), channel_count,
                                           {channel_count, input_channel_count}, options.has_bias);
  set_normal_initializer(graph_.parameters[graph_.nodes.back().weight], options.initial_standard_deviation);
  return value;
}

Value GraphBuilder::add_average_pool(const std::string& name, const Value& input, const Shape& window) {
  return append_pool(graph_, make_node(graph_, OpType::average_pool, name, {input}), window);
}

Value GraphBuilder::add_max_pool(const std::string& name, const Value& input, const Shape& window) {
  return append_pool(graph_, make_node(graph_, OpType::max_pool, name, {input}), window);
}

Value GraphBuilder::add_concatenation(const std::vector<Value>& inputs) {
  Node node = make_node(graph_, OpType::concatenate, "", inputs);
  for (const int input : std::span(node.inputs).subspan(1)) {
    check_shapes_equal(node, graph_.nodes[node.inputs[0]], graph_.nodes[input], false);
    node.channel_count += graph_.nodes[input].channel_count;
  }
  require(node.channel_count <= kMaxChannelCount, "concatenate {:?} has {} channels; expected 1 to {}",
          node.name, node.channel_count, kMaxChannelCount);
  return append_node(graph_, std::move(node));
}

Value GraphBuilder::add_sum(const std::string& name, const Value& first, const Value& second) {
  return append_elementwise(graph_, make_node(graph_, OpType::add, name, {first, second}));
}

Value GraphBuilder::add_product(const std::string& name, const Value& first, const Value& second) {
  return append_elementwise(graph_, make_node(graph_, OpType::multiply, name, {first, second}));
}

Value GraphBuilder::add_instance_norm(const std::string& name, const Value& input,
                                      const NormOptions& options) {
  return append_norm(graph_, make_node(graph_, OpType::instance_norm, name, {input}), options);
}

Value GraphBuilder::add_batch_norm(const std::string& name, const Value& input, const NormOptions& options) {
  return append_norm(graph_, make_node(graph_, OpType::batch_norm, name, {input}), options);
}

Value GraphBuilder::add_group_norm(const std::string& name, const Value& input, Index group_count,
                                   const NormOptions& options) {
  Node node = make_node(graph_, OpType::group_norm, name, {input});
  node.group_count = group_count;
  check_groups_divide(node, node.channel_count);
  return append_norm(graph_, std::move(node), options);
}

Value GraphBuilder::add_layer_norm(const std::string& name, const Value& input, const NormOptions& options) {
  return append_norm(graph_, make_node(graph_, OpType::layer_norm, name, {input}), options);
}

Value GraphBuilder::add_leaky_relu(const Value& input, double negative_slope) {
  Node node = make_node(graph_, OpType::leaky_relu, "", {input});
  require(negative_slope >= 0 && negative_slope < 1,
          "the leaky ReLU after {:?} has negative_slope {}; expected at least 0 and below 1", node.name,
          negative_slope);
  node.negative_slope = negative_slope;
  return append_node(graph_, std::move(node));
}

Value GraphBuilder::add_gelu(const Value& input) {
  return append_node(graph_, make_node(graph_, OpType::gelu, "", {input}));
}

Value GraphBuilder::add_silu(const Value& input) {
  return append_node(graph_, make_node(graph_, OpType::silu, "", {input}));
}

Value GraphBuilder::add_sigmoid(const Value& input) {
  return append_node(graph_, make_node(graph_, OpType::sigmoid, "", {input}));
}

Value GraphBuilder::add_attention(const std::string& name, const Value& query, const Value& key,
                                  const Value& value, Index head_count) {
  Node node = make_node(graph_, OpType::attention, name, {query, key, value});
  const Node& key_node = graph_.nodes[key.node_index];
  node.group_count = head_count;
  check_groups_divide(node, node.channel_count);
  check_shapes_equal(node, key_node, graph_.nodes[value.node_index], true);
  require(key_node.channel_count == node.channel_count,
          "attention {:?}: the query has {} channels, and the key {}", name, node.channel_count,
          key_node.channel_count);
  return append_node(graph_, std::move(node));
}

Value GraphBuilder::add_rotary_embedding(const Value& input, Index head_count) {
  Node node = make_node(graph_, OpType::rotary_embedding, "", {input});
  node.group_count = head_count;
  check_groups_divide(node, node.channel_count);
  require(node.channel_count / head_count % 6 == 0,
          "the rotary embedding after {:?} has {} channels per head; expected a multiple of 6", node.name,
          node.channel_count / head_count);
  return append_node(graph_, std::move(node));
}

ParameterId GraphBuilder::add_parameter(const std::string& name, const std::vector<Index>& shape,
                                        const ParameterOptions& options) {
  Parameter parameter{
      .name = name, .shape = shape, .initial_value = options.initial_value, .is_buffer = !options.is_trained};
  set_normal_initializer(parameter, options.initial_standard_deviation);
  return {graph_.add_parameter(std::move(parameter))};
}

Value GraphBuilder::add_scale(const Value& input, ParameterId factor) {
  const Node node = make_node(graph_, OpType::scale, "", {input});
  return append_node_with_parameter(graph_, node, factor, {{}, {node.channel_count}});
}

Value GraphBuilder::add_position_embedding(const Value& input, ParameterId embedding) {
  const Node node = make_node(graph_, OpType::position_embedding, "", {input});
  return append_node_with_parameter(graph_, node, embedding,
                                    {{1, compute_voxel_count(node.shape), node.channel_count}});
}

Value GraphBuilder::add_drop_path(const Value& input, double drop_rate) {
  Node node = make_node(graph_, OpType::drop_path, "", {input});
  require(drop_rate >= 0 && drop_rate < 1,
          "the drop path after {:?} has drop_rate {}; expected at least 0 and below 1", node.name, drop_rate);
  node.drop_rate = drop_rate;
  return append_node(graph_, std::move(node));
}

void GraphBuilder::add_output(const Value& logits) {
  require(logits.node_index > 0 && logits.node_index < std::ssize(graph_.nodes) &&
              !std::ranges::contains(graph_.outputs, logits.node_index),
          "an output has node_index {}; expected an operation's result that is not yet an output",
          logits.node_index);
  graph_.outputs.push_back(logits.node_index);
  std::ranges::stable_sort(graph_.outputs, std::greater(),
                           [&](int output) { return compute_voxel_count(graph_.nodes[output].shape); });
}

void GraphBuilder::add_parameter_aliases(
    const std::function<std::vector<std::string>(const std::string& name)>& list_aliases) {
  for (Parameter& parameter : graph_.parameters) parameter.aliases.append_range(list_aliases(parameter.name));
}

}  // namespace nnunet
