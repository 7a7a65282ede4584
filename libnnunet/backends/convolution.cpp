#include "backends/convolution.h"

#include <numeric>

namespace nnunet {
namespace {

std::vector<Index> compute_weight_offsets(std::span<const Index> channel_counts, Index stride,
                                          Index alignment) {
  std::vector<Index> offsets;
  Index channel = 0;
  for (const Index channel_count : channel_counts) {
    for (Index c = 0; c < round_up(channel_count, alignment); ++c)
      offsets.push_back(c < channel_count ? stride * channel++ : -1);
  }
  return offsets;
}

}  // namespace

Index Convolution::get_input_channel_count() const {
  return std::reduce(input_channel_counts.begin(), input_channel_counts.end());
}

double Convolution::get_flop_count() const {
  return 2 * static_cast<double>(batch_size * compute_voxel_count(get_output_shape())) *
         static_cast<double>(get_weight_count());
}

std::vector<Index> Convolution::compute_input_offsets(Index alignment) const {
  return compute_weight_offsets(input_channel_counts,
                                get_tap_count() * (is_input_major ? output_channel_count : 1), alignment);
}

std::vector<Index> Convolution::compute_output_offsets(Index alignment) const {
  return compute_weight_offsets(std::array{output_channel_count},
                                get_tap_count() * (is_input_major ? 1 : get_input_channel_count()),
                                alignment);
}

}  // namespace nnunet
