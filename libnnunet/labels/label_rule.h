// The rule that converts one voxel's scores (logits or probabilities) to a label, for the CPU and the GPU.
//
// It yields a selection. Without regions that is the argmax, with ties going to the lowest class. With
// regions it is 1 + the last region whose score exceeds the threshold, or 0. LabelScheme::get_label maps it
// to a label.
#pragma once

#include <cmath>
#include <cstdint>

#include "base/host_device.h"

namespace nnunet {

struct LabelRule {
  bool has_regions = false;
  float region_threshold = 0;  // 0 for logits, 0.5 for probabilities

  NNUNET_HOST_DEVICE float get_initial_threshold() const {
    return has_regions ? region_threshold : -INFINITY;
  }

  // Call this for each output channel in order, starting with `selection` 0 and the initial threshold.
  NNUNET_HOST_DEVICE void update_selection(int channel, float score, float& threshold,
                                           std::int16_t& selection) const {
    const bool is_selected = score > threshold;
    selection = is_selected ? static_cast<std::int16_t>(has_regions ? channel + 1 : channel) : selection;
    threshold = is_selected && !has_regions ? score : threshold;
  }

  template <class GetScore>
  NNUNET_HOST_DEVICE std::int16_t compute_selection(int channel_count, const GetScore& get_score) const {
    float threshold = get_initial_threshold();
    std::int16_t selection = 0;
    for (int c = 0; c < channel_count; ++c) update_selection(c, get_score(c), threshold, selection);
    return selection;
  }
};

}  // namespace nnunet
