// Cropping a volume to a bounding box, and padding it back to its original shape.
#pragma once

#include "tensor/volume.h"

namespace nnunet {

// The bounding box of the voxels where any channel is nonzero, or the whole image if there are none.
Box compute_nonzero_box(const Image& image);

// Sets background voxels of `mask` to kOutsideLabel where all channels of `image` are zero, except in holes,
// which are zero regions that do not touch the image border.
void mark_outside_voxels(const Image& image, Mask& mask);

// Copies `box` to `output`, filling the part outside `volume` with `padding`. T is float or Label.
template <class T>
void copy_box(const Volume<T>& volume, const Box& box, T padding, T* output);

template <class T>
Volume<T> crop_volume(Volume<T> volume, const Box& box, T padding = 0) {
  if (box == Box{{}, volume.shape}) return volume;
  Volume<T> result(volume.channel_count, box.get_shape());
  copy_box(volume, box, padding, result.values.data());
  return result;
}

// The inverse of crop_volume: pads `volume`, which is the region `box` of an array of `shape`, with zeros.
template <class T>
Volume<T> uncrop_volume(Volume<T> volume, const Box& box, const Shape& shape) {
  const Shape& offset = box.begin;
  return crop_volume(std::move(volume), {{-offset[0], -offset[1], -offset[2]},
                                         {shape[0] - offset[0], shape[1] - offset[1], shape[2] - offset[2]}});
}

}  // namespace nnunet
