// Block size, thread indexing and warp reduction, for all CUDA kernels.
#pragma once

#include <cstdint>

namespace nnunet::cuda {

inline constexpr int kThreadsPerBlock = 256, kWarpSize = 32;

inline unsigned get_block_count(std::int64_t item_count) {
  return static_cast<unsigned>((item_count + kThreadsPerBlock - 1) / kThreadsPerBlock);
}

__device__ inline std::int64_t get_global_thread_index() {
  return static_cast<std::int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
}

template <class T>
__device__ T reduce_warp_sum(T value) {
  for (int lane_mask = kWarpSize / 2; lane_mask > 0; lane_mask /= 2)
    value += __shfl_xor_sync(0xffffffff, value, lane_mask);
  return value;
}

}  // namespace nnunet::cuda
