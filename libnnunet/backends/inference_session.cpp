#include "backends/inference_session.h"

#include <fmt/ranges.h>

namespace nnunet {

void validate_patches(const TensorView& patches, const Graph& graph, Index max_batch_size) {
  require(!patches.device.is_gpu() && patches.batch_size >= 1 && patches.batch_size <= max_batch_size &&
              patches.channel_count == graph.get_input_channel_count() &&
              patches.shape == graph.get_patch_size(),
          ErrorCode::internal,
          "got {} patches with {} channels of shape {} on {}; expected 1 to {} with {} channels of shape {} "
          "on cpu",
          patches.batch_size, patches.channel_count, patches.shape, patches.device.to_string(),
          max_batch_size, graph.get_input_channel_count(), graph.get_patch_size());
}

}  // namespace nnunet
