// The CUDA kernels of the sliding window: tile extraction, accumulation, and resampling fused with the label
// rule.
#pragma once

#include "backends/cuda/kernels/operations.h"
#include "backends/linear_sample.h"
#include "labels/label_rule.h"

namespace nnunet::cuda {

struct Tile {
  Size start;
  bool flip_z, flip_y, flip_x;
};

// A ring buffer of image slices. Slice z is stored at index z % depth, in the layout (y, x, channel).
template <class T>
struct SliceRingBuffer {
  T* data;
  int depth, channel_count;
  Count slice_voxel_count;

  constexpr T* at(int z, Count voxel) const {
    return data + (z % depth * slice_voxel_count + voxel) * channel_count;
  }
};

struct SlidingWindowState {
  Size image_size, patch_size;
  SliceRingBuffer<float> sums, weights;
  SliceRingBuffer<float> logits;
  SliceRingBuffer<std::int16_t> selections;
  LabelRule label_rule;
  cudaStream_t stream;
};

void extract_tile(const SlidingWindowState& window, const Tile& tile, const float* image, int channel_count,
                  float* patch);

// Adds `bias` to one sample of the network's `outputs`, multiplies by `tile_weights`, and accumulates the
// result into `window.sums` starting at `first_channel`. With `should_add_weights`, also accumulates
// `tile_weights` into `window.weights`.
void accumulate_tile(const SlidingWindowState& window, const Tile& tile, const TensorDescriptor& descriptor,
                     const void* outputs, const float* bias, const float* tile_weights, int first_channel,
                     bool should_add_weights);

// Computes the logits and selections of slices [begin, end), and clears their sums and weights.
// `deferred_head_weights` is null if the sums are already logits. Sets `*non_finite_flag` to 1 if a logit is
// NaN or infinite.
void finalize_slices(const SlidingWindowState& window, int begin, int end, const float* deferred_head_weights,
                     int fold_count, int* non_finite_flag);

// Resamples the logits to `size` and writes the selections to slices [begin, end) of `mask`. `axis_samples`
// has one entry for each z of the mask, then for each y, then for each x.
void export_slices(const SlidingWindowState& window, Size size, const LinearSample* axis_samples, int begin,
                   int end, std::int16_t* mask);

}  // namespace nnunet::cuda
