#include "planning/topology.h"

#include <algorithm>
#include <cmath>

namespace nnunet {
namespace {

std::vector<int> select_axes_to_halve(int first_axis, const Spacing& spacing,
                                      const std::array<double, 3>& size, int min_edge) {
  std::vector<int> axes;
  double finest_spacing = INFINITY;
  for (int axis = first_axis; axis < 3; ++axis) {
    if (size[axis] < 2 * min_edge) continue;
    axes.push_back(axis);
    finest_spacing = std::min(finest_spacing, spacing[axis]);
  }
  std::erase_if(axes, [&](int axis) { return spacing[axis] / finest_spacing >= 2; });
  if (axes.size() == 1 && size[axes[0]] < 3 * min_edge) axes.clear();
  return axes;
}

}  // namespace

Topology compute_topology(int dimension_count, Spacing spacing, const std::array<double, 3>& patch,
                          int min_edge) {
  const int first_axis = 3 - dimension_count;
  Topology topology{
      {.dimension_count = dimension_count, .stages = {{.kernel_size = {1, 1, 1}, .stride = {1, 1, 1}}}}};
  std::vector<Stage>& stages = topology.architecture.stages;
  std::array<double, 3> size = patch;
  for (std::vector<int> axes; !(axes = select_axes_to_halve(first_axis, spacing, size, min_edge)).empty();) {
    // An axis gets kernel size 3 once its spacing is less than twice the finest spacing.
    const double finest_spacing = *std::min_element(spacing.begin() + first_axis, spacing.end());
    for (int axis = first_axis; axis < 3; ++axis) {
      if (spacing[axis] / finest_spacing < 2) stages.back().kernel_size[axis] = 3;
    }
    stages.push_back({.kernel_size = stages.back().kernel_size, .stride = {1, 1, 1}});
    for (const int axis : axes) {
      stages.back().stride[axis] = 2;
      spacing[axis] *= 2;
      size[axis] = std::ceil(size[axis] / 2);
    }
  }
  std::fill(stages.back().kernel_size.begin() + first_axis, stages.back().kernel_size.end(), 3);
  const Shape divisor = get_shape_divisor(topology.architecture);
  for (int axis = 0; axis < 3; ++axis) {
    // The median shape can end in .5, so round up to an integer even along an axis whose divisor is 1.
    topology.patch[axis] = round_up(static_cast<Index>(std::ceil(patch[axis])), divisor[axis]);
  }
  return topology;
}

double compute_feature_map_size(const Architecture& architecture, const Shape& patch, Index class_count) {
  double value_count = 0;
  auto stage_voxel_count = static_cast<double>(compute_voxel_count(patch));
  for (const Stage& stage : architecture.stages) {
    const bool is_first_stage = &stage == &architecture.stages.front(),
               is_last_stage = &stage == &architecture.stages.back();
    stage_voxel_count /= static_cast<double>(compute_voxel_count(stage.stride));
    // A residual stage has one more feature map: the stem in the first stage, the shortcut in the others.
    Index feature_map_count = architecture.class_name == kResidualUNet ? 2 * stage.encoder_block_count + 1
                                                                       : stage.encoder_block_count;
    if (!is_last_stage) feature_map_count += stage.decoder_conv_count + 1;
    value_count += stage_voxel_count * static_cast<double>(feature_map_count * stage.feature_count +
                                                           (is_first_stage ? class_count : 0));
  }
  return value_count;
}

}  // namespace nnunet
