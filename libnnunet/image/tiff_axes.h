// Which channel and slice each page of a TIFF holds, from ImageJ, OME or tifffile metadata.
#pragma once

#include <string_view>
#include <vector>

#include "platform/buffer.h"

namespace nnunet {

struct TiffAxis {
  char name;  // 'C' for channels, 'Z' for slices, 'T' for time points, 'Q' if unknown
  Index size;
};

// The axes longer than 1 that the pages span, slowest first, according to the first page's ImageDescription.
// Empty if `description` declares none. `page_sample_count` is the number of samples in one page.
std::vector<TiffAxis> parse_tiff_axes(std::string_view description, Index samples_per_pixel,
                                      Index page_sample_count);

struct TiffPageOrder {
  Index channel_count = 1;
  Index slice_count = 1;
  bool are_channels_fastest = false;

  // The index of `page` in (channel, slice) order.
  Index get_plane_index(Index page_index) const {
    return are_channels_fastest ? page_index % channel_count * slice_count + page_index / channel_count
                                : page_index;
  }
};

// Throws unless `axes` are at most one channel axis and one other axis, and span `page_count` pages.
TiffPageOrder compute_page_order(const std::vector<TiffAxis>& axes, Index page_count);

}  // namespace nnunet
