// The operands of the CPU kernels. Normalisation, activation and their derivatives are fused into loads
// (Prologue) and stores (Epilogue), so a network stores only the outputs of its convolutions.
#pragma once

#include "backends/convolution.h"
#include "platform/buffer.h"

namespace nnunet {

// Tensors are (sample, z, y, x, channel), with the channels zero-padded to a multiple of a cache line. The
// padded channel count is the pitch. Only a network's input and logits are planar: (sample, channel, z, y,
// x), unpadded.
constexpr Index compute_pitch(Index channel_count) { return round_up(channel_count, kCacheLineFloats); }

// An input tensor. A load returns leaky_relu(scale * data + shift); or, if `second_data` is set, scale * data
// + second_scale * second_data + shift; or, if `scale` is null, `data` unchanged. The coefficients are
// indexed by (sample, padded channel).
struct Prologue {
  const float* data = nullptr;
  Index channel_count = 0;
  bool is_planar = false;
  const float* scale = nullptr;
  const float* shift = nullptr;
  float negative_slope = 1;
  const float* second_data = nullptr;
  const float* second_scale = nullptr;

  Index get_pitch() const { return compute_pitch(channel_count); }
};

// An output tensor. A store adds `bias` and, if `should_accumulate`, the value already in `data`. It then
// applies the derivative of the activation, writes the result to `data` and adds it to `sums`.
struct Epilogue {
  float* data = nullptr;
  Index channel_count = 0;
  bool is_planar = false;
  const float* bias = nullptr;  // one value per padded channel
  bool should_accumulate = false;
  // Backward pass only: the result is multiplied by `pre_activation.negative_slope` wherever scale * data +
  // shift of `pre_activation` is <= 0.
  Prologue pre_activation;
  // Indexed by (sample, 2, padded channel): sum(result), then sum(result * pre_activation.data), or
  // sum(result * result) if there is no `pre_activation`.
  double* sums = nullptr;

  Index get_pitch() const { return compute_pitch(channel_count); }
};

// Several tensors act as their concatenation along the channel axis.
using Prologues = std::span<const Prologue>;
using Epilogues = std::span<const Epilogue>;

template <class Part>
Index get_total_pitch(std::span<const Part> parts) {
  Index pitch = 0;
  for (const Part& part : parts) pitch += part.get_pitch();
  return pitch;
}

// Returns the part that contains the padded channel index `channel`, and makes `channel` relative to it.
template <class Part>
const Part& find_part(std::span<const Part> parts, Index& channel) {
  const Part* part = parts.data();
  for (; channel >= part->get_pitch(); ++part) channel -= part->get_pitch();
  return *part;
}

}  // namespace nnunet
