// The back ends of backends/cpu/kernels/convolution.h, and their common code.
#pragma once

#include <functional>

#include "backends/cpu/kernels/convolution.h"

namespace nnunet {

struct MethodTable {
  decltype(&pack_weights) pack;
  decltype(&run_convolution) run;
  decltype(&compute_weight_gradient) compute_gradient;
};

void pack_winograd_weights(const Convolution&, Direction, const float* weights, PackedWeights&);
void run_winograd_convolution(const Convolution&, Direction, Prologues, const PackedWeights&, Epilogues,
                              Scratch&);
void compute_winograd_weight_gradient(const Convolution&, Prologues inputs, const Prologue& output_gradient,
                                      float* gradient, Scratch&);

void pack_direct_weights(const Convolution&, Direction, const float* weights, PackedWeights&);
void run_direct_convolution(const Convolution&, Direction, Prologues, const PackedWeights&, Epilogues,
                            Scratch&);
void compute_direct_weight_gradient(const Convolution&, Prologues inputs, const Prologue& output_gradient,
                                    float* gradient, Scratch&);

// A block of channels of the weight gradient, summed over a range of steps (blocks of voxels).
struct GradientWorkItem {
  Range steps, input_channels, output_channels;  // channel ranges include padding
  float* gradient;
};

// Calls `compute_block` in parallel on blocks of at most `input_block_size` x `output_block_size` channels.
// If there are too few blocks for the threads, the steps are split too, and the partial gradients are added
// in a fixed order.
void for_each_gradient_block(const Convolution& convolution, Index step_count, Index input_block_size,
                             Index output_block_size, float* gradient, Scratch& scratch,
                             const std::function<void(const GradientWorkItem&)>& compute_block);

}  // namespace nnunet
