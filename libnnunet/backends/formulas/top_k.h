// The size of the top-k loss's selection, compiled for both the CPU and the GPU.
#pragma once

#include <cstdint>

#include "base/host_device.h"

namespace nnunet {

// `valid_count` is the number of voxels that do not have the ignore label.
NNUNET_HOST_DEVICE std::int64_t compute_top_k_count(double top_k_percent, double valid_count) {
  const auto count = static_cast<std::int64_t>(valid_count * top_k_percent / 100);
  return count > 1 ? count : 1;
}

}  // namespace nnunet
