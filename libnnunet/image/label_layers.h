// Turns the channels of a mask file, such as 3D Slicer's layers, into one label map.
#pragma once

#include "image/stored_image.h"

namespace nnunet {

// Assigns each of `segments` the value of the label with the same name, if there is one, and merges the
// channels of `mask`. Throws if two structures would get the same value or overlap, or if `mask` is one-hot.
void merge_label_layers(Mask& mask, std::span<const StoredSegment> segments,
                        std::span<const NamedLabel> named_labels);

}  // namespace nnunet
