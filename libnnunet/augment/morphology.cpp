#include "augment/morphology.h"

#include "image/components.h"

namespace nnunet {
namespace {

using Operation = MorphologyParams::Operation;

// Dilates the voxels that equal `value` with a ball of `radius`, one run of equal voxels at a time.
Mask dilate_value(const Mask& binary_mask, Label value, double radius) {
  const auto [depth, height, width] = binary_mask.shape;
  const auto integer_radius = static_cast<Index>(radius);
  Mask result = binary_mask;
  for (Index row = 0; row < depth * height; ++row) {
    for_each_run(std::span(binary_mask.get_row(0, 0, row), width), [&](Label run_label, Index begin,
                                                                       Index end) {
      if (run_label != value) return;
      const Index z = row / height, y = row % height;
      for (Index dz = std::max(-integer_radius, -z); dz <= std::min(integer_radius, depth - 1 - z); ++dz) {
        for (Index dy = std::max(-integer_radius, -y); dy <= std::min(integer_radius, height - 1 - y); ++dy) {
          const double dx_squared = radius * radius - static_cast<double>(dz * dz + dy * dy);
          if (dx_squared < 0) continue;
          const auto dx = static_cast<Index>(std::sqrt(dx_squared));
          Label* output_row = result.get_row(0, z + dz, y + dy);
          std::fill(output_row + std::max<Index>(0, begin - dx), output_row + std::min(width, end + dx),
                    value);
        }
      }
    });
  }
  return result;
}

// `selector`, in [0, 1), chooses among the components below 15% of the patch volume. Larger ones are kept,
// since the previous stage rarely misses them.
void remove_component(Mask& mask, Label label, double selector) {
  const ConnectedComponents components = find_connected_components(mask, std::array<int, 1>{label});
  std::vector<Index> small_components;
  for (Index i = 0; i < std::ssize(components.voxel_counts); ++i) {
    if (100 * components.voxel_counts[i] < 15 * mask.get_voxel_count()) small_components.push_back(i);
  }
  if (small_components.empty()) return;
  const Index selected_component =
      small_components[static_cast<std::size_t>(selector * static_cast<double>(small_components.size()))];
  for (const auto& run : components.runs) {
    if (run.component_index == selected_component)
      std::ranges::fill(ConnectedComponents::get_run_voxels(run, mask), 0);
  }
}

}  // namespace

void apply_morphology(const MorphologyParams& params, Mask& mask) {
  if (params.operation == Operation::remove_component)
    return remove_component(mask, params.label, params.value);
  Mask binary_mask(1, mask.shape);
  std::ranges::transform(mask.values, binary_mask.values.begin(),
                         [&](Label label) { return static_cast<Label>(label == params.label); });
  const bool is_dilation_first =
      params.operation == Operation::dilate || params.operation == Operation::close;
  binary_mask = dilate_value(binary_mask, is_dilation_first ? 1 : 0, params.value);
  if (params.operation == Operation::close || params.operation == Operation::open)
    binary_mask = dilate_value(binary_mask, is_dilation_first ? 0 : 1, params.value);
  for (Index i = 0; i < mask.get_voxel_count(); ++i) {
    if (binary_mask.values[i] != 0 || mask.values[i] == params.label)
      mask.values[i] = static_cast<Label>(binary_mask.values[i] * params.label);
  }
}

}  // namespace nnunet
