// Trilinear interpolation of labels: a label's weight is the sum over the corner voxels that have it.
#pragma once

#include "tensor/volume.h"

namespace nnunet {

// Selects among labels of equal weight. `nearest` takes the nearest voxel's label if it is among them, and
// otherwise the lowest.
enum class LabelTiebreak : std::uint8_t { nearest, lowest, highest };

template <class Weight>
struct LabelVote {
  std::array<Label, 8> labels;
  std::array<Weight, 8> weights;

  constexpr Weight compute_label_weight(Label label) const {
    Weight sum = 0;
    for (int corner = 0; corner < 8; ++corner) sum += labels[corner] == label ? weights[corner] : 0;
    return sum;
  }

  // The label with the largest weight. `nearest_corner` is used only by LabelTiebreak::nearest.
  constexpr Label get_argmax_label(LabelTiebreak tiebreak, int nearest_corner) const {
    const Label nearest_label = labels[nearest_corner];
    Label best_label = nearest_label;
    Weight max_weight = compute_label_weight(best_label);
    for (const Label label : labels) {
      if (label == best_label) continue;
      const Weight weight = compute_label_weight(label);
      const bool wins_tie =
          tiebreak == LabelTiebreak::highest
              ? label > best_label
              : label < best_label && (tiebreak == LabelTiebreak::lowest || best_label != nearest_label);
      if (weight > max_weight || (weight == max_weight && wins_tie)) {
        best_label = label;
        max_weight = weight;
      }
    }
    return best_label;
  }
};

}  // namespace nnunet
