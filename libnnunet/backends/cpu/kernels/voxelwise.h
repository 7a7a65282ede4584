// CPU kernels of the layers with Pattern::voxelwise.
#pragma once

#include "backends/cpu/kernels/scheduling.h"
#include "graph/graph.h"

namespace nnunet {

struct VoxelwiseOperation {
  OpType type = OpType::input;
  Index batch_size = 0;
  Shape shape{};
  Index head_count = 1;
  float epsilon = 0;
  const float *weight = nullptr, *bias = nullptr;  // zero-padded to the channel pitch; null if absent
  std::vector<float> sample_factors;               // of drop path
};

void run_voxelwise(const VoxelwiseOperation& operation, Prologues inputs, const Epilogue& output,
                   Scratch& scratch);

// `input` is the operation's input or, for a product, the other factor.
void compute_voxelwise_input_gradient(const VoxelwiseOperation& operation, const Prologue& input,
                                      const Prologue& output_gradient, const Epilogue& input_gradient,
                                      Scratch& scratch);

// The gradients have the parameters' own layout. `weight_gradient` may be empty, and `bias_gradient` null.
void compute_voxelwise_parameter_gradient(const VoxelwiseOperation& operation, const Prologue& input,
                                          const Prologue& output_gradient, std::span<float> weight_gradient,
                                          float* bias_gradient, Scratch& scratch);

}  // namespace nnunet
