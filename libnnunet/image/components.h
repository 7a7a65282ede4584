// Connected component labelling on run-length encoded rows, whose cost scales with the surface area instead
// of the volume.
#pragma once

#include <functional>

#include "tensor/volume.h"

namespace nnunet {

enum class Connectivity : std::uint8_t { faces, full };

struct ConnectedComponents {
  struct Run {
    Index row_index;  // z * height + y
    std::int32_t begin, end;
    Index component_index;
  };
  std::vector<Run> runs;
  std::vector<Index> voxel_counts;  // indexed by component_index

  template <class T>
  static std::span<T> get_run_voxels(const Run& run, Volume<T>& volume, Index channel = 0) {
    return {volume.get_row(channel, 0, run.row_index) + run.begin,
            static_cast<std::size_t>(run.end - run.begin)};
  }
};

// `select_row(row, is_selected)` sets is_selected[x] to 1 for the row's foreground voxels and to 0 for the
// others.
using RowSelector = std::function<void(Index row, std::uint8_t* is_selected)>;
ConnectedComponents find_connected_components(const Shape& shape, Connectivity connectivity,
                                              const RowSelector& select_row);

// The components of the voxels whose label is in `labels`.
ConnectedComponents find_connected_components(const Mask& mask, std::span<const int> labels,
                                              Connectivity connectivity = Connectivity::full);

}  // namespace nnunet
