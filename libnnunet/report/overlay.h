// Overlay images: the slice of a case with the most foreground, with its labels drawn in color.
#pragma once

#include "dataset/workspace.h"
#include "report/canvas.h"

namespace nnunet {

// Returns the z index with the most foreground, or the middle slice if there is none. Each label's voxel
// count is normalized by its total, so that small structures weigh as much as large ones.
Index find_max_foreground_slice(const Mask& mask);

// Renders the slice `values`, which has `height` rows, in grayscale: one panel per element of `masks`, side
// by side, with the labels blended in at `opacity`. Each voxel becomes `zoom` x `zoom` pixels.
Canvas render_overlay(std::span<const float> values, std::span<const std::span<const Label>> masks,
                      Index height, double opacity = 0.6, Index zoom = 1);

struct OverlayOptions {
  fs::path output_directory;
  int channel_index = 0;
  bool use_raw = false;  // read the raw cases instead of the preprocessed ones
  std::string plans_name = "nnUNetPlans";
  std::string configuration;       // empty: 3d_fullres if the plans have it, otherwise 2d
  double overlay_intensity = 0.6;  // opacity of the label colors, from 0 to 1
  bool overwrite = false;          // also replace files that this command did not write
};

void plot_overlays(const Context& context, const Workspace& workspace, const std::string& dataset_name,
                   const OverlayOptions& options);

}  // namespace nnunet
