#include "onnx_export/network_writer.h"

#include <onnx/defs/attr_proto_util.h>

#include <numbers>
#include <ranges>

#include "base/error.h"
#include "planning/architecture.h"
#include "platform/files.h"

namespace nnunet {
namespace {

using TensorNames = std::vector<std::string>;

std::string add_node(onnx::GraphProto& graph, const std::string& operation, const TensorNames& inputs,
                     const std::string& output, const std::vector<onnx::AttributeProto>& attributes = {}) {
  onnx::NodeProto& node = *graph.add_node();
  node.set_op_type(operation);
  node.set_name(output);
  node.mutable_input()->Add(inputs.begin(), inputs.end());
  node.add_output(output);
  node.mutable_attribute()->Add(attributes.begin(), attributes.end());
  return output;
}

// Adds the nodes and initializers of one fold to a graph, with names that start with `prefix`.
class NetworkWriter {
 public:
  NetworkWriter(onnx::GraphProto& graph, const Graph& network, std::span<const float> weights,
                std::string prefix)
      : graph_(graph), network_(network), weights_(weights), prefix_(std::move(prefix)) {}

  // Returns the name of the logits tensor.
  std::string write() {
    const std::vector<bool> is_required = network_.find_required_nodes(1);
    TensorNames output_names(network_.nodes.size(), "image");
    for (std::size_t i = 1; i < output_names.size(); ++i) {
      TensorNames inputs;
      for (const int input : network_.nodes[i].inputs) inputs.push_back(output_names[input]);
      if (is_required[i]) output_names[i] = add_operation(network_.nodes[i], std::move(inputs));
    }
    return output_names[network_.outputs[0]];
  }

 private:
  template <class T>
  std::string add_initializer(const std::string& name, const std::vector<Index>& shape,
                              std::span<const T> values) {
    onnx::TensorProto& tensor = *graph_.add_initializer();
    tensor.set_name(prefix_ + name);
    tensor.set_data_type(std::is_same_v<T, float> ? onnx::TensorProto::FLOAT : onnx::TensorProto::INT64);
    tensor.mutable_dims()->Add(shape.begin(), shape.end());
    tensor.set_raw_data(std::string(as_byte_view(values)));
    return tensor.name();
  }

  template <class T>
  std::string add_constant(const std::vector<Index>& shape, const std::vector<T>& values) {
    return add_initializer<T>(fmt::format("constant_{}", graph_.initializer_size()), shape, values);
  }
  std::string add_scalar(float value) { return add_constant<float>({}, {value}); }
  std::string add_indices(const std::vector<Index>& values) {
    return add_constant({std::ssize(values)}, values);
  }

  std::vector<onnx::AttributeProto> make_window_attributes(const Node& node) const {
    const auto get_spatial_axes = [&](const Shape& values) {
      return get_last_axes(values, network_.dimension_count);
    };
    std::vector<Index> pads = get_spatial_axes(node.padding);
    pads.append_range(get_spatial_axes(node.padding));
    return {onnx::MakeAttribute("strides", get_spatial_axes(node.stride)),
            onnx::MakeAttribute("kernel_shape", get_spatial_axes(node.kernel)),
            onnx::MakeAttribute("pads", pads)};
  }

  std::string emit(const std::string& operation, const TensorNames& operands,
                   const std::vector<onnx::AttributeProto>& attributes = {}) {
    return add_node(graph_, operation, operands,
                    fmt::format("{}{}/{}_{}", prefix_, node_name_, operation, graph_.node_size()),
                    attributes);
  }

  std::string emit_transpose(const std::string& input, const std::vector<Index>& permutation) {
    return emit("Transpose", {input}, {onnx::MakeAttribute("perm", permutation)});
  }

  // Keeps the batch axis.
  std::string emit_reshape(const std::string& input, std::vector<Index> shape) {
    shape.insert(shape.begin(), 0);
    return emit("Reshape", {input, add_indices(shape)});
  }

  std::vector<Index> get_sample_shape(const Node& node) const {
    std::vector<Index> shape{node.channel_count};
    shape.append_range(get_last_axes(node.shape, network_.dimension_count));
    return shape;
  }

  // ONNX normalises the last axis.
  std::string emit_layer_norm(TensorNames inputs, const onnx::AttributeProto& epsilon) {
    std::vector<Index> permutation(std::from_range, std::views::iota(0, network_.dimension_count + 2));
    std::swap(permutation[1], permutation.back());
    inputs[0] = emit_transpose(inputs[0], permutation);
    return emit_transpose(emit("LayerNormalization", inputs, {epsilon}), permutation);
  }

  std::string emit_attention(const Node& node, const TensorNames& inputs) {
    const Index width = node.channel_count / node.group_count;
    // Returns (sample, head, token, channel).
    const auto split_heads = [&](const std::string& input) {
      return emit_transpose(emit_reshape(input, {node.group_count, width, -1}), {0, 1, 3, 2});
    };
    const std::string query =
        split_heads(emit("Mul", {inputs[0], add_scalar(1 / std::sqrt(static_cast<float>(width)))}));
    const std::string probabilities =
        emit("Softmax", {emit("MatMul", {query, emit_reshape(inputs[1], {node.group_count, width, -1})})});
    return emit_reshape(emit_transpose(emit("MatMul", {probabilities, split_heads(inputs[2])}), {0, 1, 3, 2}),
                        get_sample_shape(node));
  }

  // All heads, and all embeddings of one shape, share their tables.
  std::string emit_rotary_embedding(const Node& node, const std::string& input) {
    const Index width = node.channel_count / node.group_count, voxel_count = compute_voxel_count(node.shape);
    TensorNames& tables = rotary_tables_[{width, node.shape}];
    if (tables.empty()) {
      std::vector<float> cosines, sines;
      std::vector<Index> partner_channels;
      for (Index c = 0; c < width; ++c) {
        const auto [axis, frequency] = get_rotation(width, c / 2);
        const Shape strides{node.shape[1] * node.shape[2], node.shape[2], 1};
        for (Index voxel = 0; voxel < voxel_count; ++voxel) {
          const Index coordinate = voxel / strides[axis] % node.shape[axis];
          const double angle = frequency * static_cast<double>(c % 2 == 0 ? -coordinate : coordinate);
          cosines.push_back(static_cast<float>(std::cos(angle)));
          sines.push_back(static_cast<float>(std::sin(angle)));
        }
        partner_channels.push_back(c ^ 1);
      }
      tables = {add_constant({width, voxel_count}, cosines), add_constant({width, voxel_count}, sines),
                add_indices(partner_channels)};
    }
    const std::string heads = emit_reshape(input, {node.group_count, width, -1});
    const std::string partners = emit("Gather", {heads, tables[2]}, {onnx::MakeAttribute("axis", Index{2})});
    return emit_reshape(emit("Add", {emit("Mul", {heads, tables[0]}), emit("Mul", {partners, tables[1]})}),
                        get_sample_shape(node));
  }

  // Adds axes of size 1 where ONNX needs them to treat a linear layer as a convolution, or to broadcast a
  // scale.
  std::string add_parameter(const Node& node, int parameter_index) {
    const Parameter& parameter = network_.parameters[parameter_index];
    std::vector<Index> shape = parameter.shape;
    if (parameter_index == node.weight && (node.type == OpType::linear || node.type == OpType::scale))
      shape.resize(shape.size() + network_.dimension_count, 1);
    return add_initializer(parameter.name, shape, weights_.subspan(parameter.offset, parameter.size));
  }

  std::string add_operation(const Node& node, TensorNames inputs) {
    node_name_ = node.name;
    for (const int index : node.list_parameters()) inputs.push_back(add_parameter(node, index));
    const onnx::AttributeProto epsilon = onnx::MakeAttribute("epsilon", static_cast<float>(node.epsilon));
    switch (node.type) {
      case OpType::linear:
      case OpType::convolution: {
        std::vector<onnx::AttributeProto> attributes = make_window_attributes(node);
        attributes.push_back(onnx::MakeAttribute("group", node.group_count));
        return emit("Conv", inputs, attributes);
      }
      case OpType::transposed_convolution:
        return emit("ConvTranspose", inputs, make_window_attributes(node));
      case OpType::average_pool:
        return emit("AveragePool", inputs, make_window_attributes(node));
      case OpType::max_pool:
        return emit("MaxPool", inputs, make_window_attributes(node));
      case OpType::multiply:
      case OpType::scale:
        return emit("Mul", inputs);
      case OpType::position_embedding:
        return emit("Add",
                    {inputs[0], emit_reshape(emit_transpose(inputs[1], {0, 2, 1}), get_sample_shape(node))});
      case OpType::rotary_embedding:
        return emit_rotary_embedding(node, inputs[0]);
      case OpType::attention:
        return emit_attention(node, inputs);
      case OpType::layer_norm:
        return emit_layer_norm(inputs, epsilon);
      case OpType::drop_path:
        return inputs[0];
      case OpType::sigmoid:
        return emit("Sigmoid", inputs);
      case OpType::concatenate:
        return emit("Concat", inputs, {onnx::MakeAttribute("axis", Index{1})});
      case OpType::add:
        return emit("Add", inputs);
      case OpType::instance_norm:
        return emit("InstanceNormalization", inputs, {epsilon});
      case OpType::batch_norm:
        return emit("BatchNormalization", inputs, {epsilon});
      case OpType::leaky_relu:
        return emit("LeakyRelu", inputs,
                    {onnx::MakeAttribute("alpha", static_cast<float>(node.negative_slope))});
      case OpType::silu:
        return emit("Mul", {inputs[0], emit("Sigmoid", inputs)});
      case OpType::gelu: {  // opset 17 has no Gelu
        const std::string error_function =
            emit("Erf", {emit("Mul", {inputs[0], add_scalar(1 / std::numbers::sqrt2_v<float>)})});
        return emit("Mul", {emit("Mul", {inputs[0], add_scalar(0.5F)}),
                            emit("Add", {error_function, add_scalar(1)})});
      }
      default:
        fail("the ONNX export does not support {} (at {})", get_op_name(node.type), node.name);
    }
  }

  onnx::GraphProto& graph_;
  const Graph& network_;
  std::span<const float> weights_;
  std::string prefix_, node_name_;
  std::map<std::pair<Index, Shape>, TensorNames>
      rotary_tables_;  // cosines, signed sines and partner channels
};

}  // namespace

void write_ensemble(onnx::GraphProto& graph, const Graph& network, std::size_t fold_count,
                    const std::function<Buffer<float>(std::size_t)>& load_weights) {
  TensorNames fold_outputs;
  for (std::size_t i = 0; i < fold_count; ++i)
    fold_outputs.push_back(NetworkWriter(graph, network, load_weights(i), fmt::format("{}/", i)).write());
  add_node(graph, fold_count == 1 ? "Identity" : "Mean", fold_outputs, "logits");
}

}  // namespace nnunet
