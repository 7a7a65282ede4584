// The voxel grid of an image in physical (patient) coordinates.
#pragma once

#include <optional>
#include <string>

#include "image/axes.h"

namespace nnunet {

using Point = std::array<double, 3>;  // LPS coordinates (left, posterior, superior), as in DICOM and ITK

// NIfTI's qform and sform exactly as stored, so that a mask can be written with those of its image.
struct NiftiTransforms {
  int qform_code = 0;
  int sform_code = 0;
  int units = 0;
  std::array<double, 4> pixdim{};      // qfac (the sign of the third axis), then the x, y and z spacing
  std::array<double, 6> quaternion{};  // b, c, d, then the offset
  std::array<double, 12> sform{};
};

struct Grid {
  Shape shape{1, 1, 1};
  Spacing spacing{1, 1, 1};
  Point origin{};
  std::array<Point, 3> directions{{{0, 0, 1}, {0, 1, 0}, {1, 0, 0}}};  // unit vectors along z, y and x
  int dimension_count = 3;
  bool has_position = true;  // false if the format stores no origin or direction, as with PNG
  std::optional<NiftiTransforms> nifti_transforms;

  Point compute_physical_point(const std::array<double, 3>& index) const;
};

// Throws unless the spacing is positive and finite, and the origin and direction are finite.
void check_grid(const Grid& grid);

Grid reorder_axes(const Grid& grid, const AxisOrder& order);

// The orientation code: the anatomical directions of increasing x, y and z, such as "RAS" or "LPS".
std::string get_orientation_code(const Grid& grid);

// The permutation and flips that align `grid` most closely with `orientation` or with `target`.
AxisOrder compute_reorientation(const Grid& grid, const std::string& orientation);
AxisOrder compute_reorientation(const Grid& grid, const Grid& target);

// The maximum distance between corresponding corners of two grids of equal shape.
struct GridDistance {
  double max_millimeters = 0;
  double max_voxels = 0;
};
GridDistance compute_grid_distance(const Grid& a, const Grid& b);

}  // namespace nnunet
