// Evaluates an ONNX graph on one 3D patch, with naive loops that follow the operator specifications.
#pragma once

#include <onnx/onnx_pb.h>

#include <cstring>
#include <map>

#include "onnx_export/onnx_tensor.h"

namespace nnunet {

class OnnxInterpreter {
 public:
  explicit OnnxInterpreter(const onnx::GraphProto& graph) : graph_(graph) {
    for (const onnx::TensorProto& tensor : graph.initializer()) {
      if (tensor.data_type() == onnx::TensorProto::INT64) {
        std::vector<Index>& indices = indices_[tensor.name()];
        indices.resize(tensor.raw_data().size() / sizeof(Index));
        std::memcpy(indices.data(), tensor.raw_data().data(), tensor.raw_data().size());
        continue;
      }
      std::vector<float>& values = weights_[tensor.name()];
      values.resize(tensor.raw_data().size() / sizeof(float));
      std::memcpy(values.data(), tensor.raw_data().data(), tensor.raw_data().size());
      dimensions_[tensor.name()].assign(tensor.dims().begin(), tensor.dims().end());
      values_[tensor.name()] = {dimensions_[tensor.name()], {std::from_range, values}};
    }
  }

  Image evaluate_graph(const Image& input) {
    values_[graph_.input(0).name()] = OnnxTensor::from_image(input);
    for (const onnx::NodeProto& node : graph_.node()) values_[node.output(0)] = evaluate_node(node);
    return values_.at(graph_.output(0).name()).to_image();
  }

 private:
  static const onnx::AttributeProto& get_attribute(const onnx::NodeProto& node, const std::string& name) {
    const auto attribute = std::ranges::find(node.attribute(), name, &onnx::AttributeProto::name);
    require(attribute != node.attribute().end(), "ONNX node \"{}\" has no attribute \"{}\"", node.name(),
            name);
    return *attribute;
  }

  static Shape get_shape(const onnx::NodeProto& node, const std::string& name, int start_index = 0) {
    const onnx::AttributeProto& attribute = get_attribute(node, name);
    return {attribute.ints(start_index), attribute.ints(start_index + 1), attribute.ints(start_index + 2)};
  }

  static Shape get_position(Index voxel_index, const Shape& shape) {
    return {voxel_index / shape[2] / shape[1], voxel_index / shape[2] % shape[1], voxel_index % shape[2]};
  }

  // Evaluates Conv or ConvTranspose. Both connect each voxel of a low-resolution tensor (the output of Conv,
  // the input of ConvTranspose) to a kernel-sized window of a high-resolution tensor. The weight layout is
  // [low-resolution channel][high-resolution channel][tap].
  Image evaluate_convolution(const onnx::NodeProto& node, const Image& input, bool is_transposed) const {
    const Shape kernel = get_shape(node, "kernel_shape"), stride = get_shape(node, "strides"),
                leading_pad = get_shape(node, "pads"), trailing_pad = get_shape(node, "pads", 3);
    Image output(
        dimensions_.at(node.input(1)).at(is_transposed ? 1 : 0),
        [&] {
          Shape shape{};
          for (int axis = 0; axis < 3; ++axis) {
            const Index margin = kernel[axis] - leading_pad[axis] - trailing_pad[axis];
            shape[axis] = is_transposed ? (input.shape[axis] - 1) * stride[axis] + margin
                                        : (input.shape[axis] - margin) / stride[axis] + 1;
          }
          return shape;
        }(),
        0.0F);
    for (Index c = 0; c < output.channel_count && node.input_size() > 2; ++c)
      std::ranges::fill(output.get_channel(c), weights_.at(node.input(2)).at(c));
    const Image &low_resolution = is_transposed ? input : output,
                &high_resolution = is_transposed ? output : input;
    const Index tap_count = compute_voxel_count(kernel), input_voxel_count = input.get_voxel_count(),
                output_voxel_count = output.get_voxel_count();
    const Index input_channel_stride = tap_count * (is_transposed ? high_resolution.channel_count : 1),
                output_channel_stride = tap_count * (is_transposed ? 1 : high_resolution.channel_count);
    const float* weights = weights_.at(node.input(1)).data();
    for (Index i = 0; i < low_resolution.get_voxel_count() * tap_count; ++i) {
      const Index low_resolution_index = i / tap_count, tap = i % tap_count;
      const Shape position = get_position(low_resolution_index, low_resolution.shape),
                  offset = get_position(tap, kernel);
      Index high_resolution_index = 0;
      bool is_inside = true;
      for (int axis = 0; axis < 3; ++axis) {
        const Index coordinate = position[axis] * stride[axis] + offset[axis] - leading_pad[axis];
        is_inside = is_inside && coordinate >= 0 && coordinate < high_resolution.shape[axis];
        high_resolution_index = high_resolution_index * high_resolution.shape[axis] + coordinate;
      }
      if (!is_inside) continue;
      const float* source = &input.values[is_transposed ? low_resolution_index : high_resolution_index];
      float* target = &output.values[is_transposed ? high_resolution_index : low_resolution_index];
      for (Index output_channel = 0; output_channel < output.channel_count; ++output_channel) {
        for (Index input_channel = 0; input_channel < input.channel_count; ++input_channel)
          target[output_channel * output_voxel_count] +=
              source[input_channel * input_voxel_count] *
              weights[output_channel * output_channel_stride + input_channel * input_channel_stride + tap];
      }
    }
    return output;
  }

  void apply_instance_norm(const onnx::NodeProto& node, Image& image) const {
    const auto element_count = static_cast<double>(image.get_voxel_count());
    for (Index c = 0; c < image.channel_count; ++c) {
      double mean = 0, variance = 0;
      for (const float value : image.get_channel(c)) mean += value / element_count;
      for (const float value : image.get_channel(c))
        variance += (value - mean) * (value - mean) / element_count;
      const double scale = weights_.at(node.input(1)).at(c) /
                           std::sqrt(variance + get_attribute(node, "epsilon").f()),
                   bias = weights_.at(node.input(2)).at(c);
      for (float& value : image.get_channel(c)) value = static_cast<float>((value - mean) * scale + bias);
    }
  }

  // The operators on (1, channel, z, y, x) tensors.
  Image evaluate_image_node(const onnx::NodeProto& node) const {
    const std::string& op_type = node.op_type();
    Image result = values_.at(node.input(0)).to_image();
    if (op_type == "Conv" || op_type == "ConvTranspose")
      return evaluate_convolution(node, result, op_type != "Conv");
    if (op_type == "AveragePool") {
      const Shape window = get_shape(node, "kernel_shape");
      Image pooled(result.channel_count,
                   {result.shape[0] / window[0], result.shape[1] / window[1], result.shape[2] / window[2]},
                   0.0F);
      for (Index i = 0; i < std::ssize(result.values); ++i) {
        const auto [z, y, x] = get_position(i % result.get_voxel_count(), result.shape);
        pooled.get_row(i / result.get_voxel_count(), z / window[0], y / window[1])[x / window[2]] +=
            result.values[i] / static_cast<float>(compute_voxel_count(window));
      }
      return pooled;
    }
    if (op_type == "InstanceNormalization") {
      apply_instance_norm(node, result);
      return result;
    }
    require(op_type == "Concat" && get_attribute(node, "axis").i() == 1 && node.input_size() == 2,
            "ONNX operator \"{}\" is not implemented", op_type);
    result.channel_count += values_.at(node.input(1)).shape[1];
    result.values.append_range(values_.at(node.input(1)).values);
    return result;
  }

  OnnxTensor evaluate_node(const onnx::NodeProto& node) const {
    const std::string& op_type = node.op_type();
    const auto get_input = [&](int i) -> const OnnxTensor& { return values_.at(node.input(i)); };
    OnnxTensor result = get_input(0);
    if (op_type == "Add") return result.combine(get_input(1), std::plus());
    if (op_type == "Mul") return result.combine(get_input(1), std::multiplies());
    if (op_type == "MatMul") return result.multiply_matrices(get_input(1));
    if (op_type == "Reshape") return result.reshape(indices_.at(node.input(1)));
    if (op_type == "Gather")
      return result.gather(get_attribute(node, "axis").i(), indices_.at(node.input(1)));
    if (op_type == "Transpose")
      return result.transpose({std::from_range, get_attribute(node, "perm").ints()});
    if (op_type == "Softmax") return result.apply_softmax();
    if (op_type == "LayerNormalization")
      return result.normalize(get_attribute(node, "epsilon").f())
          .combine(get_input(1), std::multiplies())
          .combine(get_input(2), std::plus());
    if (op_type == "LeakyRelu") {
      const float slope = get_attribute(node, "alpha").f();
      for (float& value : result.values) value *= value < 0 ? slope : 1;
    } else if (op_type == "Sigmoid" || op_type == "Erf") {
      for (float& value : result.values)
        value = op_type == "Erf" ? std::erf(value) : 1 / (1 + std::exp(-value));
    } else if (op_type == "Mean") {
      for (int i = 1; i < node.input_size(); ++i) result = result.combine(get_input(i), std::plus());
      for (float& value : result.values) value /= static_cast<float>(node.input_size());
    } else if (op_type != "Identity") {
      return OnnxTensor::from_image(evaluate_image_node(node));
    }
    return result;
  }

  const onnx::GraphProto& graph_;
  std::map<std::string, std::vector<float>> weights_;
  std::map<std::string, std::vector<Index>> dimensions_;
  std::map<std::string, std::vector<Index>> indices_;
  std::map<std::string, OnnxTensor> values_;
};

}  // namespace nnunet
