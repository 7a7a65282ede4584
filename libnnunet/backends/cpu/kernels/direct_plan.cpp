#include "backends/cpu/kernels/direct_plan.h"

#include <algorithm>

namespace nnunet {
namespace {

Shape unflatten_index(Index i, const Shape& shape) {
  return {i / (shape[1] * shape[2]), i / shape[2] % shape[1], i % shape[2]};
}

}  // namespace

DirectPlan::DirectPlan(const Convolution& convolution, Direction direction)
    : batch_size(convolution.batch_size),
      grid_shape(convolution.get_output_shape()),
      source_shape(convolution.input_shape),
      source_stride(convolution.stride),
      destination_shape(grid_shape),
      destination_stride{1, 1, 1} {
  const bool is_forward = direction == Direction::forward;
  if (!is_forward) {
    std::swap(source_shape, destination_shape);
    std::swap(source_stride, destination_stride);
  }
  for (Index p = 0; p < compute_voxel_count(destination_stride); ++p) {
    Phase& phase = phases.emplace_back(Phase{unflatten_index(p, destination_stride)});
    for (Index tap = 0; tap < convolution.get_tap_count(); ++tap) {
      Shape offset = unflatten_index(tap, convolution.kernel);
      bool is_contributing = true;
      for (int axis = 0; axis < 3; ++axis) {
        offset[axis] -= convolution.padding[axis];
        if (is_forward) continue;
        const Index distance = phase.offset[axis] - offset[axis];
        is_contributing = is_contributing && distance % destination_stride[axis] == 0;
        offset[axis] = distance / destination_stride[axis];
      }
      if (!is_contributing) continue;
      const auto existing_offset = std::ranges::find(read_offsets, offset);
      phase.terms.push_back({existing_offset - read_offsets.begin(), tap});
      if (existing_offset == read_offsets.end()) read_offsets.push_back(offset);
    }
  }
}

void DirectPlan::list_runs(Range rows, std::vector<RowRun>& runs) const {
  runs.clear();
  for (Index row = rows.begin; row < rows.end; row += runs.back().row_count) {
    const auto [z, y, x] = unflatten_index(row % compute_voxel_count(grid_shape), grid_shape);
    runs.push_back({row / compute_voxel_count(grid_shape), z, y, x,
                    std::min(grid_shape[2] - x, rows.end - row), row - rows.begin});
  }
}

void DirectPlan::prefetch_reads(std::span<const RowRun> runs, Prologues prologues, Range channels,
                                Prefetcher& prefetcher) const {
  for (const RowRun& run : runs) {
    for (const Shape& offset : read_offsets) {
      // Voxels at offset[1] < 0 were already read by the previous run.
      if (offset[2] != 0 || offset[1] < 0) continue;
      const auto [valid_rows, voxel] = locate_read(run, offset);
      if (valid_rows.size() > 0)
        prefetcher.add_range(prologues, channels, voxel, run.row_count * source_stride[2]);
    }
  }
}

void DirectPlan::prefetch_writes(std::span<const RowRun> runs, Epilogues epilogues, Range channels,
                                 bool use_streaming_stores, Prefetcher& prefetcher) const {
  for (const Phase& phase : phases) {
    if (phase.offset[2] != 0) continue;
    for (const RowRun& run : runs)
      prefetcher.add_range(epilogues, channels, locate_write(run, phase.offset),
                           run.row_count * destination_stride[2], use_streaming_stores);
  }
}

}  // namespace nnunet
