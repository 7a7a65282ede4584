// Describes a direct convolution as a matrix product with one row per output voxel.
//
// In the forward direction, a row reads one input voxel per tap and writes one output voxel. In
// backward_data, it reads a few neighbouring output voxels, and writes one input voxel per phase (an offset
// within the stride), using the taps that contribute to that phase.
#pragma once

#include "backends/cpu/kernels/convolution.h"

namespace nnunet {

// Consecutive matrix rows, whose voxels are adjacent along x.
struct RowRun {
  Index sample, z, y, x, row_count;
  Index first_row;  // index within the block of rows
};

struct DirectPlan {
  struct Term {
    Index read_index;  // index into `read_offsets`
    Index tap;
  };
  struct Phase {
    Shape offset;
    std::vector<Term> terms;
  };

  Index batch_size;
  Shape grid_shape;  // one matrix row per voxel of this grid and sample
  Shape source_shape, source_stride, destination_shape, destination_stride;
  std::vector<Shape> read_offsets;  // relative to a row's position in the source tensor
  std::vector<Phase> phases;

  DirectPlan(const Convolution& convolution, Direction direction);

  Index get_row_count() const { return batch_size * compute_voxel_count(grid_shape); }
  void list_runs(Range rows, std::vector<RowRun>& runs) const;

  // Returns the rows of `run` whose read at `offset` is inside the source tensor, and the index of the voxel
  // that the first row of `run` would read.
  std::pair<Range, Index> locate_read(const RowRun& run, const Shape& offset) const {
    const Index z = run.z * source_stride[0] + offset[0], y = run.y * source_stride[1] + offset[1],
                x_stride = source_stride[2], x = run.x * x_stride + offset[2];
    if (z < 0 || z >= source_shape[0] || y < 0 || y >= source_shape[1]) return {};
    Range valid_rows{0, run.row_count};
    while (valid_rows.begin < valid_rows.end && x + valid_rows.begin * x_stride < 0) ++valid_rows.begin;
    while (valid_rows.begin < valid_rows.end && x + (valid_rows.end - 1) * x_stride >= source_shape[2])
      --valid_rows.end;
    return {valid_rows, ((run.sample * source_shape[0] + z) * source_shape[1] + y) * source_shape[2] + x};
  }

  Index locate_write(const RowRun& run, const Shape& offset) const {
    return ((run.sample * destination_shape[0] + run.z * destination_stride[0] + offset[0]) *
                destination_shape[1] +
            run.y * destination_stride[1] + offset[1]) *
               destination_shape[2] +
           run.x * destination_stride[2] + offset[2];
  }

  void prefetch_reads(std::span<const RowRun> runs, Prologues prologues, Range channels,
                      Prefetcher& prefetcher) const;
  void prefetch_writes(std::span<const RowRun> runs, Epilogues epilogues, Range channels,
                       bool use_streaming_stores, Prefetcher& prefetcher) const;
};

}  // namespace nnunet
