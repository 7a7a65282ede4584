#include "image/components.h"

#include <algorithm>
#include <cstring>

namespace nnunet {
namespace {

using Run = ConnectedComponents::Run;

// Union-find with path halving. While runs are being merged, `component_index` is the index of the parent
// run, which is never greater than the run's own index.
Index find_root(std::vector<Run>& runs, Index run_index) {
  while (runs[run_index].component_index != run_index)
    run_index = runs[run_index].component_index = runs[runs[run_index].component_index].component_index;
  return run_index;
}

void merge_overlapping_runs(std::vector<Run>& runs, Index a, Index a_end, Index b, Index b_end,
                            int neighbor_radius) {
  while (a < a_end && b < b_end) {
    if (runs[a].begin < runs[b].end + neighbor_radius && runs[b].begin < runs[a].end + neighbor_radius) {
      const Index root_a = find_root(runs, a), root_b = find_root(runs, b);
      runs[std::max(root_a, root_b)].component_index = std::min(root_a, root_b);
    }
    ++(runs[a].end < runs[b].end ? a : b);
  }
}

std::int32_t find_value(const std::vector<std::uint8_t>& row, std::int32_t start_index, int value) {
  const auto* match = static_cast<const std::uint8_t*>(
      std::memchr(row.data() + start_index, value, row.size() - start_index));
  return static_cast<std::int32_t>(match != nullptr ? match - row.data() : std::ssize(row));
}

}  // namespace

ConnectedComponents find_connected_components(const Shape& shape, Connectivity connectivity,
                                              const RowSelector& select_row) {
  ConnectedComponents result;
  std::vector<Run>& runs = result.runs;
  const int neighbor_radius = connectivity == Connectivity::full ? 1 : 0;
  std::vector<Index> first_run_indices(shape[0] * shape[1] + 1);
  std::vector<std::uint8_t> is_selected(shape[2]);
  for (Index row = 0; row < shape[0] * shape[1]; ++row) {
    select_row(row, is_selected.data());
    for (auto x = find_value(is_selected, 0, 1); x < shape[2];
         x = find_value(is_selected, runs.back().end, 1)) {
      runs.push_back({row, x, find_value(is_selected, x, 0), std::ssize(runs)});
    }
    first_run_indices[row + 1] = std::ssize(runs);
    const auto merge_with_row = [&](Index other_row) {
      merge_overlapping_runs(runs, first_run_indices[row], first_run_indices[row + 1],
                             first_run_indices[other_row], first_run_indices[other_row + 1], neighbor_radius);
    };
    const Index y = row % shape[1];
    if (y > 0) merge_with_row(row - 1);
    for (Index dy = -neighbor_radius; dy <= neighbor_radius && row >= shape[1]; ++dy) {
      if (y + dy >= 0 && y + dy < shape[1]) merge_with_row(row - shape[1] + dy);
    }
  }
  // Numbers the components. A run's parent precedes it, so the parent's `component_index` is already final.
  for (Index i = 0; i < std::ssize(runs); ++i) {
    const bool is_root = runs[i].component_index == i;
    runs[i].component_index =
        is_root ? std::ssize(result.voxel_counts) : runs[runs[i].component_index].component_index;
    if (is_root) result.voxel_counts.push_back(0);
    result.voxel_counts[runs[i].component_index] += runs[i].end - runs[i].begin;
  }
  return result;
}

ConnectedComponents find_connected_components(const Mask& mask, std::span<const int> labels,
                                              Connectivity connectivity) {
  std::vector<std::uint8_t> is_label_selected(1 << 16);
  for (const int label : labels) is_label_selected[static_cast<std::uint16_t>(label)] = 1;
  return find_connected_components(mask.shape, connectivity, [&](Index row, std::uint8_t* is_selected) {
    std::transform(mask.get_row(0, 0, row), mask.get_row(0, 0, row + 1), is_selected,
                   [lookup_table = is_label_selected.data()](Label label) {
                     return lookup_table[static_cast<std::uint16_t>(label)];
                   });
  });
}

}  // namespace nnunet
