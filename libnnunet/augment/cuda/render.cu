#include <cub/block/block_reduce.cuh>

#include "augment/cuda/render.h"
#include "backends/cuda/kernels/threads.cuh"

namespace nnunet::cuda {
namespace {

__device__ BlockMoments make_empty_moments() { return {INFINITY, -INFINITY, 0, 0, 0}; }

struct MergeMoments {
  __device__ BlockMoments operator()(const BlockMoments& a, const BlockMoments& b) const {
    return {fminf(a.min_value, b.min_value), fmaxf(a.max_value, b.max_value), a.count + b.count,
            a.sum + b.sum, a.square_sum + b.square_sum};
  }
};

// Returns the block's total to every thread.
__device__ BlockMoments reduce_block_moments(const BlockMoments& thread_moments) {
  using Reduce = cub::BlockReduce<BlockMoments, kThreadsPerBlock>;
  __shared__ Reduce::TempStorage storage;
  __shared__ BlockMoments result;
  const BlockMoments total = Reduce(storage).Reduce(thread_moments, MergeMoments());
  if (threadIdx.x == 0) result = total;
  __syncthreads();
  const BlockMoments block_total = result;
  __syncthreads();
  return block_total;
}

__device__ Moments finalize_moments(const BlockMoments* block_moments) {
  static_assert(RenderParams::kMaxBlockCount <= kThreadsPerBlock);
  const BlockMoments total =
      reduce_block_moments(threadIdx.x < gridDim.y ? block_moments[threadIdx.x] : make_empty_moments());
  const double mean = total.sum / total.count;
  const double variance = fmax(total.square_sum - mean * total.sum, 0.0) / fmax(total.count - 1, 1.0);
  return {total.min_value, total.max_value, static_cast<float>(mean), static_cast<float>(sqrt(variance))};
}

// Grid-stride loop over the patch. blockIdx.x selects a sample or a channel, and the blocks along y partition
// its voxels.
template <class Visitor>
__device__ void for_each_thread_voxel(const Voxel& size, Visitor visit) {
  for (int i = blockIdx.y * kThreadsPerBlock + threadIdx.x; i < size[0] * size[1] * size[2];
       i += gridDim.y * kThreadsPerBlock) {
    const int row = i / size[2];
    visit(i, Voxel{row / size[1], row % size[1], i % size[2]});
  }
}

__global__ void __launch_bounds__(kThreadsPerBlock) extract_labels(RenderParams params) {
  const SampleSource source = params.sources[blockIdx.x];
  const Index sample_offset =
      Index{blockIdx.x} * params.patch_size[0] * params.patch_size[1] * params.patch_size[2];
  for_each_thread_voxel(params.patch_size, [&](int i, const Voxel& voxel) {
    const Label label = params.raw_labels[sample_offset + i] =
        source.map.sample_label(source.mask, voxel[0], voxel[1], voxel[2]);
    params.labels[sample_offset + i] = label < 0 ? 0 : label;
  });
}

// Round 0 extracts each channel from its source, and round r runs each channel's r-th pass. A channel
// alternates between `images` and `scratch_images`, starting so that its last pass writes `images`.
template <bool kIsExtractionRound>
__global__ void __launch_bounds__(kThreadsPerBlock) run_round(RenderParams params, int round_index) {
  const ChannelSchedule schedule = params.schedules[blockIdx.x];
  if (round_index > schedule.pass_count) return;
  const Index voxel_count = Index{params.patch_size[0]} * params.patch_size[1] * params.patch_size[2],
              sample = blockIdx.x / params.channel_count;
  const bool is_last_round = round_index == schedule.pass_count,
             writes_final_array = (schedule.pass_count - round_index) % 2 == 0;
  const VoxelPass* next_pass = params.passes + schedule.first_pass + round_index;
  const bool should_compute_moments = !is_last_round && next_pass->needs_moments(),
             is_box_only = should_compute_moments && next_pass->kind == VoxelPass::Kind::fill_box;
  const auto get_round_moments = [&](int source_round) {
    return params.moments + (Index{blockIdx.x} * RenderParams::kRetainedRoundCount +
                             source_round % RenderParams::kRetainedRoundCount) *
                                gridDim.y;
  };
  float* output = (writes_final_array ? params.images : params.scratch_images) + blockIdx.x * voxel_count;
  BlockMoments thread_moments = make_empty_moments();
  const auto store_voxel = [&](int i, const Voxel& voxel, float value) {
    output[i] =
        is_last_round && schedule.is_masked && params.raw_labels[sample * voxel_count + i] < 0 ? 0 : value;
    if (should_compute_moments && (!is_box_only || next_pass->is_in_box(voxel)))
      thread_moments =
          MergeMoments()(thread_moments, {value, value, 1, value, static_cast<double>(value) * value});
  };
  if constexpr (kIsExtractionRound) {
    const SampleSource source = params.sources[sample];
    const float* values = source.image + blockIdx.x % params.channel_count * source.channel_stride;
    for_each_thread_voxel(params.patch_size, [&](int i, const Voxel& voxel) {
      store_voxel(i, voxel, source.map.sample_image(values, voxel[0], voxel[1], voxel[2]));
    });
  } else {
    const VoxelPass pass = next_pass[-1];
    const Moments input_moments =
        pass.needs_moments() ? finalize_moments(get_round_moments(round_index - 1)) : Moments{};
    const Moments previous_moments = pass.kind == VoxelPass::Kind::restore_moments
                                         ? finalize_moments(get_round_moments(round_index - 2))
                                         : Moments{};
    const ChannelView input{
        (writes_final_array ? params.scratch_images : params.images) + blockIdx.x * voxel_count,
        params.patch_size};
    for_each_thread_voxel(params.patch_size, [&](int i, const Voxel& voxel) {
      store_voxel(i, voxel, pass.compute_voxel(input, voxel, params.tables, input_moments, previous_moments));
    });
  }
  if (!should_compute_moments) return;
  thread_moments = reduce_block_moments(thread_moments);
  if (threadIdx.x == 0) get_round_moments(round_index)[blockIdx.y] = thread_moments;
}

}  // namespace

void render_batch(const RenderParams& params, cudaStream_t stream) {
  const int block_count =
      compute_blocks_per_channel(Index{params.patch_size[0]} * params.patch_size[1] * params.patch_size[2]);
  const dim3 grid(params.sample_count * params.channel_count, block_count);
  extract_labels<<<dim3(params.sample_count, block_count), kThreadsPerBlock, 0, stream>>>(params);
  run_round<true><<<grid, kThreadsPerBlock, 0, stream>>>(params, 0);
  for (int round_index = 1; round_index <= params.max_pass_count; ++round_index)
    run_round<false><<<grid, kThreadsPerBlock, 0, stream>>>(params, round_index);
}

}  // namespace nnunet::cuda
