// CPU convolutions: forward, backward_data (its adjoint) and the weight gradient. A transposed convolution
// runs as backward_data.
#pragma once

#include <memory>

#include "backends/cpu/kernels/scheduling.h"

namespace nnunet {

enum class Direction : std::uint8_t { forward, backward_data };

bool is_method_supported(Method method, const Convolution& convolution);

// Depends only on shapes, not on timings, so that results are reproducible.
Method choose_method(const Convolution& convolution, bool use_bf16);

// Weights reordered for one Method and one Direction.
struct PackedWeights {
  Buffer<float> values;
  std::shared_ptr<const void> layout;  // the dnnl::memory::desc of `values`; oneDNN only
};

void pack_weights(const Convolution& convolution, Direction direction, const float* weights,
                  PackedWeights& packed_weights);

void run_convolution(const Convolution& convolution, Direction direction, Prologues prologues,
                     const PackedWeights& weights, Epilogues epilogues, Scratch& scratch);

// Overwrites `gradient`, which has the layout of the unpacked weights.
void compute_weight_gradient(const Convolution& convolution, Prologues inputs,
                             const Prologue& output_gradient, float* gradient, Scratch& scratch);

}  // namespace nnunet
