// Scaled dot-product attention on the CPU. Scores are computed in blocks and never stored, so memory is
// linear in the number of tokens.
#pragma once

#include "backends/cpu/kernels/scheduling.h"

namespace nnunet {

struct Attention {
  Index batch_size = 0, query_count = 0, key_count = 0, channel_count = 0, head_count = 0;

  // Per sample and head. It is a multiple of every instruction set's panel width.
  Index get_normalizer_pitch() const { return round_up(query_count, 2 * kCacheLineFloats); }
  Index get_normalizer_count() const { return batch_size * head_count * get_normalizer_pitch(); }
};

// Each tensor is (sample, token, padded channel).
struct AttentionTensors {
  const float *query = nullptr, *key = nullptr, *value = nullptr;
  float* output = nullptr;
  float* normalizers = nullptr;  // the log-sum-exp of each query's scores; null if no backward pass follows
};

void run_attention(const Attention& attention, const AttentionTensors& tensors, Scratch& scratch);

// Returns the gradients of the query, the key and the value, which are in the shared buffer of `scratch`.
std::array<const float*, 3> compute_attention_gradients(const Attention& attention,
                                                        const AttentionTensors& tensors,
                                                        const float* output_gradient, Scratch& scratch);

}  // namespace nnunet
