// Distances between the surfaces of two binary masks, in millimetres, as in Nikolov et al. 2021, "Clinically
// Applicable Segmentation of Head and Neck Anatomy for Radiotherapy". A surface is a set of marching-cubes
// patches at the voxel corners, and each patch is weighted by its area.
#pragma once

#include "evaluate/mask_overlay.h"

namespace nnunet {

struct SurfaceMetrics {
  double hausdorff_95;   // the larger of the two directions
  double mean_distance;  // the mean of the two directions
  double surface_dice;   // the fraction of both surfaces within `tolerance` of the other
};

// Distances are NaN if either mask is empty. With `is_2d`, the surfaces are contours in a single slice. Needs
// 5 bytes for each corner of the overlay.
SurfaceMetrics compare_surfaces(const MaskOverlay& overlay, const Spacing& spacing, bool is_2d,
                                double tolerance);

// The same for binary masks with the values 0 and 1.
SurfaceMetrics compare_surfaces(const Mask& truth, const Mask& prediction, const Spacing& spacing, bool is_2d,
                                double tolerance);

// Returns the patch area (with `is_2d`, the contour length) for each inside/outside pattern of a cube's eight
// corners. Bit 4z + 2y + x of the pattern is corner (z, y, x).
std::array<double, 256> compute_patch_areas(const Spacing& spacing, bool is_2d);

}  // namespace nnunet
