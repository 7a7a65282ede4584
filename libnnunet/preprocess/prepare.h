// Crops, normalises and resamples one case to network input. Used by both training and prediction.
#pragma once

#include "planning/plans.h"

namespace nnunet {

// The geometry needed to map a case's cropped voxels back to the grid of its file.
struct CaseGeometry {
  ImageGeometry image_geometry;
  AxisOrder transpose;
  Box crop_box;  // of the crop, after transposition

  Shape get_uncropped_shape() const { return transpose.permute_values(image_geometry.get_grid().shape); }
  Spacing get_spacing() const { return transpose.permute_values(image_geometry.get_spacing()); }
};

struct Case {
  Image image;
  Mask mask;  // may be empty
  CaseGeometry geometry;
};

// Crops to the non-zero bounding box and transposes, which is the same for all configurations. Background
// voxels outside the non-zero region become `kOutsideLabel` in the mask.
Case crop_case(Scan scan, Mask mask, const AxisOrder& transpose);

// Normalises and resamples a cropped case.
Case prepare_case(Case cropped_case, const Plans& plans, const Configuration& configuration);

// One-hot encode a cascade's previous-stage `mask`, as one channel for each label from 1 to `label_count`.
void write_one_hot(const Mask& mask, int label_count, float* output);
void append_one_hot(Image& image, const Mask& mask, int label_count);

// Estimates the peak memory use of reading and preparing one case.
Index estimate_preparation_bytes(const Shape& shape, const Shape& resampled_case_shape, Index channel_count);

}  // namespace nnunet
