// GraphBuilder describes a network as a graph of operations. It needs C++17.
//
// Every value is a (sample, channel, z, y, x) tensor. In a 2D network the depth is 1, and the z entry of each
// kernel, stride and window is ignored. An operation's parameters are NAME.weight and NAME.bias, with the
// shapes that PyTorch's module of the same kind gives them. Invalid arguments throw a std::runtime_error.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace nnunet {

using Shape = std::array<std::int64_t, 3>;  // z, y, x

// The result of one operation.
struct Value {
  int node_index = -1;
  std::int64_t channel_count = 0;
  Shape shape{};
};

// An odd kernel size is zero-padded by half of it on each side. An even one is not padded.
struct ConvolutionOptions {
  Shape kernel{1, 1, 1};
  Shape stride{1, 1, 1};
  std::int64_t group_count = 1;
  bool has_bias = true;
};

struct LinearOptions {
  bool has_bias = true;
  float initial_standard_deviation = 0;  // 0 selects He's initialisation, as for convolutions
};

struct ParameterOptions {
  float initial_value = 0;
  float initial_standard_deviation = 0;  // if positive, the values are normal with mean 0 instead
  bool is_trained = true;
};

// The result of add_parameter.
struct ParameterId {
  int index = -1;
};

struct NormOptions {
  double epsilon = 1e-5;
  float initial_weight = 1;
};

struct Graph;

class [[gnu::visibility("default")]] GraphBuilder {
 public:
  // `graph` must contain its input node. The library constructs the builder that an architecture receives.
  explicit GraphBuilder(Graph& graph) : graph_(graph) {}

  Value get_input() const;

  Value add_convolution(const std::string& name, const Value& input, std::int64_t channel_count,
                        const ConvolutionOptions& options = {});
  // Upsamples by `stride`, with a kernel of the same size.
  Value add_transposed_convolution(const std::string& name, const Value& input, std::int64_t channel_count,
                                   const Shape& stride, bool has_bias = true);
  // Multiplies the channels of each voxel by one matrix.
  Value add_linear(const std::string& name, const Value& input, std::int64_t channel_count,
                   const LinearOptions& options = {});

  // The stride equals `window`, which must divide the input's shape.
  Value add_average_pool(const std::string& name, const Value& input, const Shape& window);
  Value add_max_pool(const std::string& name, const Value& input, const Shape& window);

  Value add_concatenation(const std::vector<Value>& inputs);  // along the channels
  Value add_sum(const std::string& name, const Value& first, const Value& second);
  Value add_product(const std::string& name, const Value& first, const Value& second);

  Value add_instance_norm(const std::string& name, const Value& input, const NormOptions& options = {});
  Value add_batch_norm(const std::string& name, const Value& input, const NormOptions& options = {});
  Value add_group_norm(const std::string& name, const Value& input, std::int64_t group_count,
                       const NormOptions& options = {});
  // Normalises the channels of each voxel.
  Value add_layer_norm(const std::string& name, const Value& input, const NormOptions& options = {});

  Value add_leaky_relu(const Value& input, double negative_slope = 0.01);
  Value add_gelu(const Value& input);  // the exact form, with erf
  Value add_silu(const Value& input);
  Value add_sigmoid(const Value& input);

  // Scaled dot-product attention, with each voxel as a token and the channels split into contiguous heads.
  // `key` and `value` may have another spatial shape than `query`.
  Value add_attention(const std::string& name, const Value& query, const Value& key, const Value& value,
                      std::int64_t head_count);

  // Rotates pairs of channels by angles proportional to the voxel's z, y and x, each in a third of every
  // head. The frequencies fall geometrically from 1 towards 1/10000.
  Value add_rotary_embedding(const Value& input, std::int64_t head_count);

  // Declares a tensor whose checkpoint key is `name`. At most one of the next two operations may use it.
  ParameterId add_parameter(const std::string& name, const std::vector<std::int64_t>& shape,
                            const ParameterOptions& options = {});
  // Multiplies by `factor`, whose shape is {} or {channel count}.
  Value add_scale(const Value& input, ParameterId factor);
  // Adds `embedding`, whose shape is {1, voxel count, channel count}.
  Value add_position_embedding(const Value& input, ParameterId embedding);

  // In training, zeroes each sample with probability `drop_rate`, and divides the others by 1 - `drop_rate`.
  Value add_drop_path(const Value& input, double drop_rate);

  // Marks logits. Prediction uses the first output that has the input's shape. Any others are for deep
  // supervision, and their shapes must divide it.
  void add_output(const Value& logits);

  // Makes checkpoints also store each parameter added so far under the keys that `list_aliases` returns for
  // it.
  void add_parameter_aliases(
      const std::function<std::vector<std::string>(const std::string& name)>& list_aliases);

 private:
  Graph& graph_;
};

}  // namespace nnunet
