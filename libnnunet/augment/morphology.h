// Perturbs the masks of a cascade's previous stage, so that the next stage does not learn to copy them.
#pragma once

#include "augment/patch_params.h"

namespace nnunet {

void apply_morphology(const MorphologyParams& params, Mask& mask);

}  // namespace nnunet
