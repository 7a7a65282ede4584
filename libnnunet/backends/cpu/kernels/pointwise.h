// CPU kernels for residual addition, average pooling, and their gradients.
#pragma once

#include "backends/cpu/kernels/scheduling.h"

namespace nnunet {

// Writes leaky_relu(sum of `terms`). Each term has as many channels as all `epilogues` together.
void add_terms(Index batch_size, const Shape& shape, Prologues terms, float negative_slope,
               Epilogues epilogues);

// Average pooling if `output_shape` is smaller than `input_shape`; its backward pass if it is larger.
void compute_average_pool(Index batch_size, const Shape& input_shape, const Prologue& prologue,
                          const Shape& output_shape, const Epilogue& epilogue);

// Applies `prologues` and writes their concatenation, padding included, as fp32 or bfloat16.
void materialize_inputs(Index batch_size, const Shape& shape, Prologues prologues, bool use_bf16,
                        void* destination);

}  // namespace nnunet
