// The random parameters of one training patch, sampled into plain data before any voxel is read.
#pragma once

#include "augment/training_set.h"
#include "base/random.h"
#include "planning/recipe.h"

namespace nnunet {

using Matrix = std::array<std::array<double, 3>, 3>;
inline constexpr Matrix kIdentity{{{1, 0, 0}, {0, 1, 0}, {0, 0, 1}}};

// The settings that all patches of a run have in common.
struct PatchConfig {
  Shape patch_size{};
  int dimension_count = 3;
  Index channel_count = 1;  // image channels
  // Foreground labels of a cascade's previous stage. Each becomes a one-hot input channel.
  int previous_stage_label_count = 0;
  std::vector<bool> is_channel_masked;  // per channel, whether it is set to 0 outside the nonzero mask
  std::vector<int> mirror_axes;
  AugmentationSettings augmentation{.enabled = false};

  bool is_in_plane() const;
  double get_max_rotation_angle() const;
  Shape compute_crop_shape() const;  // the patch size plus a margin for rotation and scaling
};

struct IntensityParams {
  IntensityTransform transform;
  Index channel;
  std::array<double, 3> values;  // per axis, from the configured range; most transforms use only [0]
  std::uint64_t seed;            // for the transform's other random choices
};

struct MorphologyParams {
  enum class Operation : std::uint8_t { dilate, erode, close, open, remove_component };
  Operation operation;
  Label label;
  double value;  // the radius or, for remove_component, a value in [0, 1) that selects the component
};

struct PatchParams {
  Index case_index = 0;
  Box crop;
  // Maps an offset from the patch center to an offset from the crop center.
  std::optional<Matrix> affine_matrix;
  AxisOrder axis_order;  // mirroring, transposition and 90-degree rotations
  std::vector<IntensityParams> intensity_params;
  std::vector<MorphologyParams> morphology;
};

Box sample_crop(const PatchConfig& config, const CaseSamplingInfo& sampling_info, bool force_foreground,
                Random& random);

// Samples every field except `case_index` and `crop`.
PatchParams sample_augmentation(const PatchConfig& config, Random& random);

}  // namespace nnunet
