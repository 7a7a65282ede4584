// Renders a batch of augmented patches on the GPU. One kernel launch runs the next pass of every channel in
// the batch, so a batch needs few launches.
#pragma once

#include <cuda_runtime_api.h>

#include "augment/sampling.h"
#include "augment/voxel_pass.h"

namespace nnunet::cuda {

struct SampleSource {
  PatchMap map;
  const float* image;
  const Label* mask;
  Index channel_stride;
};

struct ChannelSchedule {
  int first_pass, pass_count;
  bool is_masked;  // set to 0 where the label is kOutsideLabel
};

struct BlockMoments {
  float min_value, max_value;
  double count, sum, square_sum;
};

struct RenderParams {
  static constexpr int kMaxBlockCount = 256, kRetainedRoundCount = 3;

  Voxel patch_size;
  int sample_count, channel_count, max_pass_count;
  const SampleSource* sources;
  const ChannelSchedule* schedules;  // indexed by (sample, channel)
  const VoxelPass* passes;
  const float* tables;
  float *images, *scratch_images;
  Label *labels, *raw_labels;  // `raw_labels` keeps kOutsideLabel; `labels` has 0 instead
  BlockMoments* moments;       // indexed by (sample, channel, round % kRetainedRoundCount, block)
};

constexpr int compute_blocks_per_channel(Index voxel_count) {
  return static_cast<int>(std::min<Index>(ceil_div(voxel_count, 2048), RenderParams::kMaxBlockCount));
}

void render_batch(const RenderParams& params, cudaStream_t stream);

}  // namespace nnunet::cuda
