// A compact bit volume of one target's voxels in a ground-truth and a predicted mask. Empty planes are
// dropped, so the cost of processing it depends on the planes that the target occupies, not on its bounding
// box.
#pragma once

#include <map>
#include <optional>

#include "dataset/labels.h"
#include "tensor/volume.h"

namespace nnunet {

struct MaskOverlay {
  static constexpr std::uint8_t kTruth = 1, kPrediction = 2;

  // Each voxel is a combination of kTruth and kPrediction. Consecutive empty planes are collapsed into the
  // first of them, which preserves surfaces and connectivity.
  Volume<std::uint8_t> bits;
  // Per axis, each plane's index in the original masks.
  std::array<std::vector<Index>, 3> plane_indices;
};

// Indexes the planes that each label occupies once, for use with many targets. `truth` and `prediction` must
// outlive the builder.
class OverlayBuilder {
 public:
  OverlayBuilder(const Mask& truth, const Mask& prediction);

  // Predicted voxels whose ground-truth label is `ignore_label` are excluded.
  MaskOverlay build_overlay(const Target& target, std::optional<int> ignore_label) const;

 private:
  const Mask &truth_, &prediction_;
  std::map<Label, std::array<std::vector<std::uint8_t>, 3>> occupied_planes_;
};

struct ComponentCounts {
  Index total_count = 0;
  Index overlapping_count = 0;  // components that share a voxel with the other mask
};

// Counts the 26-connected components of `mask_bit`, which is MaskOverlay::kTruth or kPrediction. Visited
// voxels are marked in unused bits of `overlay`, so call this at most once for each `mask_bit`.
ComponentCounts count_components(MaskOverlay& overlay, std::uint8_t mask_bit);

}  // namespace nnunet
