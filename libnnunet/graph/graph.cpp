#include "graph/graph.h"

#include <algorithm>

#include "base/error.h"
#include "base/random.h"
#include "runtime/parallel.h"

namespace nnunet {

std::string_view get_op_name(OpType type) {
  static constexpr auto kNames = std::to_array<std::string_view>({"input",
                                                                  "convolution",
                                                                  "transposed convolution",
                                                                  "linear",
                                                                  "average pool",
                                                                  "max pool",
                                                                  "concatenate",
                                                                  "add",
                                                                  "multiply",
                                                                  "instance norm",
                                                                  "batch norm",
                                                                  "group norm",
                                                                  "layer norm",
                                                                  "leaky ReLU",
                                                                  "GELU",
                                                                  "SiLU",
                                                                  "sigmoid",
                                                                  "attention",
                                                                  "scale",
                                                                  "position embedding",
                                                                  "rotary embedding",
                                                                  "drop path"});
  static_assert(kNames.size() == std::to_underlying(OpType::drop_path) + 1);
  return kNames[std::to_underlying(type)];
}

std::vector<int> Node::list_parameters() const {
  std::vector indices{weight, bias, running_mean, running_variance};
  std::erase(indices, kNoIndex);
  return indices;
}

Rotation get_rotation(Index head_channel_count, Index pair_index) {
  const Index pairs_per_axis = head_channel_count / 6;
  return {static_cast<int>(pair_index / pairs_per_axis),
          std::pow(10000.0,
                   -static_cast<double>(pair_index % pairs_per_axis) / static_cast<double>(pairs_per_axis))};
}

Shape Graph::get_downsample_factor(std::size_t output_index) const {
  Shape factor{};
  std::ranges::transform(get_patch_size(), nodes[outputs[output_index]].shape, factor.begin(),
                         std::divides());
  return factor;
}

std::vector<bool> Graph::find_required_nodes(std::size_t output_count) const {
  std::vector<bool> is_required(nodes.size());
  for (const int output : std::span(outputs).first(output_count)) is_required[output] = true;
  for (std::size_t i = nodes.size(); i-- > 0;) {
    for (const int input : nodes[i].inputs) is_required[input] = is_required[input] || is_required[i];
  }
  return is_required;
}

int Graph::add_parameter(Parameter parameter) {
  constexpr Index kMaxWeightCount = Index{1} << 31;
  parameter.offset = weight_count;
  parameter.size = compute_element_count(parameter.shape);
  weight_count += parameter.size;
  require(weight_count <= kMaxWeightCount, ErrorCode::limit_exceeded,
          "the network has at least {} weights; the limit is {}", weight_count, kMaxWeightCount);
  parameters.push_back(std::move(parameter));
  return static_cast<int>(parameters.size()) - 1;
}

Buffer<float> Graph::make_initial_weights(std::uint64_t seed) const {
  Buffer<float> weights(weight_count);
  parallel_for(std::ssize(parameters), [&](Index i) {
    const Parameter& parameter = parameters[i];
    const std::span values = std::span(weights).subspan(parameter.offset, parameter.size);
    std::ranges::fill(values, parameter.initial_value);
    if (parameter.initializer == Parameter::Initializer::constant) return;
    Random random{seed, 0x77656967687473, static_cast<std::uint64_t>(i)};
    double standard_deviation = parameter.initial_value;
    if (parameter.initializer == Parameter::Initializer::he_normal) {
      const double fan_in = static_cast<double>(parameter.size) / static_cast<double>(parameter.shape[0]);
      standard_deviation = std::sqrt(2 / (1 + 0.01 * 0.01) / fan_in);
    }
    for (float& value : values) value = static_cast<float>(standard_deviation * random.normal());
  });
  return weights;
}

}  // namespace nnunet
