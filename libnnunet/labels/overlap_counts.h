// Confusion counts of two masks, and the Dice and IoU derived from them.
#pragma once

#include "labels/label_scheme.h"

namespace nnunet {

struct OverlapCounts {
  Index true_positive_count = 0, false_positive_count = 0, false_negative_count = 0, true_negative_count = 0;

  double compute_dice() const;  // NaN if both masks are empty
  double compute_iou() const;

  OverlapCounts operator+(const OverlapCounts& other) const {
    return {
        true_positive_count + other.true_positive_count, false_positive_count + other.false_positive_count,
        false_negative_count + other.false_negative_count, true_negative_count + other.true_negative_count};
  }
};

// Returns one entry per target, from a single pass over the masks. Voxels where `truth` equals `ignore_label`
// are excluded.
std::vector<OverlapCounts> count_overlap(std::span<const Label> truth, std::span<const Label> prediction,
                                         std::span<const Target> targets, std::optional<int> ignore_label);

}  // namespace nnunet
