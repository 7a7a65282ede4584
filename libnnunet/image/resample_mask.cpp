// Resamples label maps. Only voxels at label boundaries are interpolated, so the cost does not depend on the
// number of labels.
#include <cmath>

#include "image/resample.h"
#include "runtime/parallel.h"

namespace nnunet {
namespace {

constexpr Label kMixedLabel = INT16_MIN;

// The weight of the lower (`side` 0) or upper (`side` 1) neighbour. Its rounding matches SciPy's, which
// determines the result for voxels exactly midway between two labels.
double compute_corner_weight(const AxisTable& table, Index i, int side) {
  const double lower_weight = 1 - table.fractions[i];
  return side == 0 ? lower_weight : 1 - lower_weight;
}

// Rounds the position in double precision, as nnU-Net does; comparing the fraction with 0.5 can differ.
int get_nearest_side(const AxisTable& table, Index i) {
  return std::floor(table.indices[i] + table.fractions[i] + 0.5) > table.indices[i] ? 1 : 0;
}

void resample_row(const Mask& mask, const Resampling& resampling, Index z, Index y,
                  Label* __restrict common_labels, Label* __restrict output) {
  const auto& [z_table, y_table, x_table] = resampling.axes;
  const std::array rows{mask.get_row(0, z_table.indices[z], y_table.indices[y]),
                        mask.get_row(0, z_table.indices[z], y_table.get_next_index(y)),
                        mask.get_row(0, z_table.get_next_index(z), y_table.indices[y]),
                        mask.get_row(0, z_table.get_next_index(z), y_table.get_next_index(y))};
  int difference_bits = 0;
  for (Index x = 0; x < x_table.input_size; ++x) {
    const Label label = rows[0][x];
    common_labels[x] =
        ((label ^ rows[1][x]) | (label ^ rows[2][x]) | (label ^ rows[3][x])) == 0 ? label : kMixedLabel;
    difference_bits |= common_labels[x] ^ rows[0][0];
  }
  if (difference_bits == 0) {
    std::fill_n(output, x_table.size(), rows[0][0]);
    return;
  }
  for (Index x = 0; x < x_table.size(); ++x) {
    const Index lower_index = x_table.indices[x], upper_index = x_table.get_next_index(x);
    output[x] = common_labels[lower_index];
    if (common_labels[lower_index] != kMixedLabel && common_labels[lower_index] == common_labels[upper_index])
      continue;
    LabelVote<double> vote{};
    for (int corner = 0; corner < 8; ++corner) {
      vote.labels[corner] = rows[corner / 2][corner % 2 == 0 ? lower_index : upper_index];
      vote.weights[corner] = compute_corner_weight(z_table, z, corner / 4) *
                             compute_corner_weight(y_table, y, corner / 2 % 2) *
                             compute_corner_weight(x_table, x, corner % 2);
    }
    output[x] = vote.get_argmax_label(
        resampling.tiebreak,
        4 * get_nearest_side(z_table, z) + 2 * get_nearest_side(y_table, y) + get_nearest_side(x_table, x));
  }
}

}  // namespace

Mask resample_volume(Mask mask, const Resampling& resampling) {
  if (mask.shape == resampling.get_output_shape()) return mask;
  Mask result(1, resampling.get_output_shape());
  const Index height = result.shape[1];
  parallel_for_chunks(result.shape[0] * height, 256, [&](Index begin, Index end) {
    Buffer<Label> common_labels(mask.shape[2]);
    for (Index row = begin; row < end; ++row) {
      resample_row(mask, resampling, row / height, row % height, common_labels.data(),
                   result.get_row(0, 0, row));
    }
  });
  return result;
}

}  // namespace nnunet
