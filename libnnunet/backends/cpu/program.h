// CpuProgram: a graph compiled for the CPU kernels. It is immutable, so any number of executors can share it.
#pragma once

#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/convolution.h"
#include "graph/memory_plan.h"

namespace nnunet {

// One layer's parameters, packed for its forward pass.
struct LayerWeights {
  PackedWeights packed_filter;
  // Zero-padded to the channel pitch. `weight` is that of a voxelwise layer.
  std::vector<float> weight, bias, norm_weight, norm_bias, running_mean, running_variance;
};

struct CpuProgram {
  // A layer stores only the result of its main operation. Its consumers apply the norm and the activation.
  // In training, attention also stores the normalizers of its softmax.
  enum Role : std::uint8_t { kOutput, kGradient, kSoftmaxNormalizers };

  struct Options {
    Index batch_size = 1;
    std::size_t output_count = 1;
    std::vector<bool> is_trained;  // for each parameter; empty for inference
    std::function<Method(const Convolution&)> select_method;
  };

  Options options;
  FusedGraph graph;
  Schedule schedule;
  std::vector<Convolution> convolutions;  // indexed by layer
  MemoryPlan memory;

  CpuProgram(const Graph& network, Options program_options);

  bool is_training() const { return !options.is_trained.empty(); }
  Attention get_attention(int layer_index, Index sample_count) const;

  void pack_layer_weights(int layer_index, const float* weights, LayerWeights& layer_weights) const;
  std::vector<LayerWeights> pack_all_weights(const float* weights) const;
  Index estimate_packed_bytes() const;  // the size of the result of `pack_all_weights`
};

inline Direction get_forward_direction(const Layer& layer) {
  return layer.pattern == Pattern::convolution ? Direction::forward : Direction::backward_data;
}

// Whether the gradient through the layer's activation depends on its stored output.
inline bool has_pre_activation(const Layer& layer) {
  return layer.has_norm() || layer.pattern == Pattern::sum;
}

}  // namespace nnunet
