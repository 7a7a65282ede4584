// CUB's device-wide sort of floats.
#pragma once

#include <algorithm>
#include <compare>

#include "emulation/streams.h"

namespace cub {

struct DeviceRadixSort {
  // Without a `workspace`, this only sets `workspace_bytes`.
  static cudaError_t SortKeysDescending(void* workspace, std::size_t& workspace_bytes, const float* input,
                                        float* output, std::size_t count, int /*begin_bit*/ = 0,
                                        int /*end_bit*/ = 32, cudaStream_t stream = nullptr) {
    const std::size_t required_bytes = count * sizeof(float);
    if (workspace == nullptr) {
      workspace_bytes = required_bytes;
      return cudaSuccess;
    }
    if (workspace_bytes < required_bytes) return emulation::set_last_error(cudaErrorInvalidValue);
    emulation::enqueue(stream, [=] {
      float* keys = static_cast<float*>(workspace);
      std::copy_n(input, count, keys);
      std::sort(keys, keys + count, [](float a, float b) { return std::is_gt(std::strong_order(a, b)); });
      std::copy_n(keys, count, output);
    });
    return cudaSuccess;
  }
};

}  // namespace cub
