// Separable resampling with one lookup table per axis, shared by preprocessing, augmentation and export.
#pragma once

#include <algorithm>
#include <optional>

#include "image/label_vote.h"

namespace nnunet {

// The resampling parameters from the plans.
struct ResamplingRule {
  int order = 3;    // 0 nearest, 1 linear, 3 cubic B-spline
  int order_z = 0;  // along the low-resolution axis of an anisotropic image
  std::optional<bool> force_separate_z;
  double anisotropy_threshold = 3;
  LabelTiebreak tiebreak = LabelTiebreak::nearest;
  bool is_enabled = true;
};

// Output voxel i samples the input at position `indices[i] + fractions[i]`.
struct AxisTable {
  Index input_size = 0;
  int order = 0;
  std::vector<std::int32_t> indices;
  std::vector<double> fractions;

  AxisTable() = default;
  AxisTable(Index input_size, Index output_size, int order);

  Index size() const { return std::ssize(indices); }
  bool is_identity() const { return input_size == size(); }
  // The second input index for linear interpolation; equals indices[i] if fractions[i] is 0.
  Index get_next_index(Index i) const { return indices[i] + (fractions[i] > 0 ? 1 : 0); }
};

struct Resampling {
  std::array<AxisTable, 3> axes;
  int separate_axis = -1;
  LabelTiebreak tiebreak = LabelTiebreak::nearest;

  Resampling(const ResamplingRule& rule, const Shape& input_shape, const Shape& output_shape,
             const Spacing& input_spacing, const Spacing& output_spacing);

  Shape get_input_shape() const { return {axes[0].input_size, axes[1].input_size, axes[2].input_size}; }
  Shape get_output_shape() const { return {axes[0].size(), axes[1].size(), axes[2].size()}; }
};

// The shape that covers the same physical extent at `output_spacing`, with at least one voxel per axis.
Shape compute_resampled_shape(const Shape& shape, const Spacing& input_spacing,
                              const Spacing& output_spacing);

// Resamples `axis` of `input`, an array of `shape`, into `output`.
void resample_axis(const float* input, const Shape& shape, int axis, const AxisTable& table, float* output);

Image resample_volume(Image image, const Resampling& resampling);
Mask resample_volume(Mask mask, const Resampling& resampling);

}  // namespace nnunet
