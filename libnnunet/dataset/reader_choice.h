// Chooses the image reader for new plans, and the orientation in which it returns scans.
#pragma once

#include "dataset/description.h"

namespace nnunet {

// False for 2D images and for formats that store no axis directions.
inline bool has_orientation(const Grid& grid) { return grid.has_position && grid.dimension_count == 3; }

// A key under `kExtraKey` in fingerprints and plans. Its value is the orientation in which all training scans
// were stored. It is present only if the reader reorients them to a different one.
inline constexpr const char* kStoredOrientationKey = "stored_orientation";

// Returns the orientation shared by all `grids` that have one, or "" if they differ or none has one.
std::string find_common_orientation(std::span<const Grid> grids);

// `grids` are those of the training cases. Volumes get nnU-Net's reorienting reader. The exception is when
// all cases share one orientation, and either `keep_stored_orientation` is set or dataset.json names a
// reader: the returned reader then has that shared orientation.
ImageReader choose_dataset_reader(const Context& context, const DatasetDescription& description,
                                  std::span<const Grid> grids, bool keep_stored_orientation);

}  // namespace nnunet
