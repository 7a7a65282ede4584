// Extracts a patch from a case by cropping, or by rotating and scaling. Reads only the required voxels.
#pragma once

#include "augment/patch_params.h"
#include "augment/sampling.h"

namespace nnunet {

// The output buffers of one patch. `previous_stage_mask` is empty outside a cascade.
struct PatchView {
  std::span<float> image;
  std::span<Label> mask, previous_stage_mask;
};

// Returns the box of the case that the patch depends on. It may be empty.
Box compute_source_box(const PatchConfig& config, const PatchParams& params, const Shape& shape);

// Returns the map from patch voxels to positions in `box`, which is stored in an array of `array_shape`.
PatchMap make_patch_map(const PatchConfig& config, const PatchParams& params, const Box& box,
                        const Shape& array_shape);

// `data` must contain `box`. Outside `box`, image values are 0 and labels are kOutsideLabel.
void extract_patch(const PatchConfig& config, const PatchParams& params, const CaseData& data, const Box& box,
                   const PatchView& output);

}  // namespace nnunet
