// The tile positions and Gaussian tile weights of the sliding window.
#pragma once

#include "tensor/volume.h"

namespace nnunet {

// Returns evenly spaced tile offsets along an axis, at most `step_size * patch_length` apart. An axis shorter
// than the patch gets one centered tile, whose offset may be negative.
std::vector<Index> compute_tile_starts(Index length, Index patch_length, double step_size);

// nnU-Net's Gaussian importance map, including its rounding to half precision.
Image compute_tile_weights(const Shape& patch_shape);

}  // namespace nnunet
