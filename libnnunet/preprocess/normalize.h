// Intensity normalisation of one channel.
#pragma once

#include "planning/plans.h"

namespace nnunet {

// Normalises `values` in place. If `mask` is not empty, z-score normalisation uses and changes only the
// voxels that are not `kOutsideLabel` in it. The other schemes ignore `mask`.
void normalize_channel(std::span<float> values, NormalizationScheme scheme,
                       const IntensityStatistics& training_statistics, std::span<const Label> mask);

}  // namespace nnunet
