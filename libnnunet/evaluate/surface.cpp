#include "evaluate/surface.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "runtime/parallel.h"

namespace nnunet {
namespace {

// The grid of voxel corners of an overlay. With `is_2d`, the slice serves as its own neighbor along z, so the
// grid has depth 1.
struct CornerGrid {
  const MaskOverlay& overlay;
  bool is_2d;
  Shape shape{};
  std::array<std::vector<double>, 3> positions;  // in mm

  CornerGrid(const MaskOverlay& overlay, const Spacing& spacing, bool is_2d)
      : overlay(overlay), is_2d(is_2d) {
    for (int axis = 0; axis < 3; ++axis) {
      std::vector<Index> indices = overlay.plane_indices[axis];
      if (axis > 0 || !is_2d) indices.push_back(indices.back() + 1);
      for (const Index index : indices)
        positions[axis].push_back(static_cast<double>(index - indices[0]) * spacing[axis]);
      shape[axis] = std::ssize(indices);
    }
  }

  // Calls visit(corner_index, pattern) for each corner on the surface of `mask_bit`, in increasing index
  // order.
  template <class Visit>
  void for_each_patch(std::uint8_t mask_bit, Visit visit) const {
    const Volume<std::uint8_t>& bits = overlay.bits;
    const Index width = bits.shape[2];
    // `column_patterns[x + 1]` encodes the four voxels at x that adjoin this row of corners, in bits 0, 2, 4
    // and 6.
    std::vector<std::uint8_t> column_patterns(width + 2);
    for (Index row = 0; row < shape[0] * shape[1]; ++row) {
      std::ranges::fill(column_patterns, 0);
      for (int neighbor = 0; neighbor < 4; ++neighbor) {
        const Index z = row / shape[1] + (is_2d ? 0 : neighbor / 2 - 1),
                    y = row % shape[1] + neighbor % 2 - 1;
        if (z < 0 || z >= bits.shape[0] || y < 0 || y >= bits.shape[1]) continue;
        const std::uint8_t* source = bits.get_row(0, z, y);
        std::uint8_t* __restrict target = column_patterns.data() + 1;
        const auto pattern_bit = static_cast<std::uint8_t>(1 << 2 * neighbor);
        for (Index x = 0; x < width; ++x) target[x] |= (source[x] & mask_bit) != 0 ? pattern_bit : 0;
      }
      for (Index x = 0; x <= width; ++x) {
        const auto pattern = static_cast<std::uint8_t>(column_patterns[x] | column_patterns[x + 1] << 1);
        if (pattern != 0 && pattern != 255) visit(row * shape[2] + x, pattern);
      }
    }
  }
};

// The in-place 1D squared distance transform of `line`, computed as the lower envelope of parabolas
// (Felzenszwalb and Huttenlocher 2012). `envelope` is scratch memory.
void compute_distance_transform_1d(float* line, Index stride, std::span<const double> positions,
                                   std::vector<std::array<double, 3>>& envelope) {
  envelope.clear();  // per parabola: position, height, start of the interval where it is lowest
  for (Index i = 0; i < std::ssize(positions); ++i) {
    const double position = positions[i], height = line[i * stride];
    if (std::isinf(height)) continue;
    double start = -INFINITY;
    for (; !envelope.empty(); envelope.pop_back()) {
      const auto& [previous_position, previous_height, previous_start] = envelope.back();
      start = (height + position * position - previous_height - previous_position * previous_position) /
              (2 * (position - previous_position));
      if (start > previous_start) break;
    }
    envelope.push_back({position, height, start});
  }
  for (Index i = 0, k = 0; i < std::ssize(positions) && !envelope.empty(); ++i) {
    const double position = positions[i];
    while (k + 1 < std::ssize(envelope) && envelope[k + 1][2] < position) ++k;
    line[i * stride] =
        static_cast<float>((position - envelope[k][0]) * (position - envelope[k][0]) + envelope[k][1]);
  }
}

void compute_squared_distances(const CornerGrid& grid, std::uint8_t mask_bit, Buffer<float>& distances) {
  std::ranges::fill(distances, INFINITY);
  grid.for_each_patch(mask_bit, [&](Index corner_index, std::uint8_t) { distances[corner_index] = 0; });
  Index stride = 1;
  for (int axis = 2; axis >= 0; stride *= grid.shape[axis--]) {
    const Index length = grid.shape[axis];
    parallel_for_chunks(std::ssize(distances) / length, 1024, [&](Index begin, Index end) {
      std::vector<std::array<double, 3>> envelope;
      for (Index line = begin; line < end; ++line)
        compute_distance_transform_1d(&distances[line / stride * stride * length + line % stride], stride,
                                      grid.positions[axis], envelope);
    });
  }
}

// An area-weighted quantile: returns the smallest of the non-negative `values` at which the cumulative area
// reaches `target_area`. Uses radix selection on the float bit patterns, which needs no sorted copy.
float select_area_weighted_quantile(std::span<const float> values, std::span<const std::uint8_t> patterns,
                                    const std::array<double, 256>& areas, double target_area) {
  std::uint64_t prefix = 0;
  for (int shift = 24; shift >= 0; shift -= 8) {
    std::array<double, 256> histogram{};
    for (std::size_t i = 0; i < values.size(); ++i) {
      const std::uint64_t key = std::bit_cast<std::uint32_t>(values[i]) >> shift;
      if (key >> 8 == prefix) histogram[key & 255] += areas[patterns[i]];
    }
    std::size_t last_digit = 255, digit = 0;
    while (last_digit > 0 && histogram[last_digit] == 0) --last_digit;
    while (digit < last_digit && histogram[digit] < target_area) target_area -= histogram[digit++];
    prefix = prefix << 8 | digit;
  }
  return std::bit_cast<float>(static_cast<std::uint32_t>(prefix));
}

struct DirectedMetrics {
  double area = 0, area_within_tolerance = 0, mean = NAN, percentile_95 = NAN;
};

// Measures the distances from the surface of `source_bit` to that of `target_bit`. `squared_distances` is
// scratch memory with one element per corner.
DirectedMetrics measure_distances(const CornerGrid& grid, std::uint8_t source_bit, std::uint8_t target_bit,
                                  const std::array<double, 256>& areas, double tolerance,
                                  Buffer<float>& squared_distances) {
  compute_squared_distances(grid, target_bit, squared_distances);
  Buffer<std::uint8_t> patterns(squared_distances.size());
  std::size_t patch_count = 0;
  DirectedMetrics metrics;
  double weighted_sum = 0;
  grid.for_each_patch(source_bit, [&](Index corner_index, std::uint8_t pattern) {
    const double distance = std::sqrt(static_cast<double>(squared_distances[corner_index])),
                 area = areas[pattern];
    metrics.area += area;
    metrics.area_within_tolerance +=
        distance <= tolerance * (1 + 1e-6) ? area : 0;  // the margin allows for float rounding
    weighted_sum += distance * area;
    squared_distances[patch_count] =
        squared_distances[corner_index];  // in place, since patch_count <= corner
    patterns[patch_count++] = pattern;
  });
  if (patch_count == 0 || std::isinf(weighted_sum)) return metrics;
  metrics.mean = weighted_sum / metrics.area;
  metrics.percentile_95 = std::sqrt(static_cast<double>(select_area_weighted_quantile(
      std::span(squared_distances).first(patch_count), patterns, areas, 0.95 * metrics.area)));
  return metrics;
}

}  // namespace

SurfaceMetrics compare_surfaces(const MaskOverlay& overlay, const Spacing& spacing, bool is_2d,
                                double tolerance) {
  const CornerGrid grid(overlay, spacing, is_2d);
  const auto areas = compute_patch_areas(spacing, is_2d);
  Buffer<float> squared_distances(compute_voxel_count(grid.shape));
  const DirectedMetrics truth_to_prediction = measure_distances(
      grid, MaskOverlay::kTruth, MaskOverlay::kPrediction, areas, tolerance, squared_distances);
  const DirectedMetrics prediction_to_truth = measure_distances(
      grid, MaskOverlay::kPrediction, MaskOverlay::kTruth, areas, tolerance, squared_distances);
  return {std::max(truth_to_prediction.percentile_95, prediction_to_truth.percentile_95),
          (truth_to_prediction.mean + prediction_to_truth.mean) / 2,
          (truth_to_prediction.area_within_tolerance + prediction_to_truth.area_within_tolerance) /
              (truth_to_prediction.area + prediction_to_truth.area)};
}

SurfaceMetrics compare_surfaces(const Mask& truth, const Mask& prediction, const Spacing& spacing, bool is_2d,
                                double tolerance) {
  return compare_surfaces(OverlayBuilder(truth, prediction).build_overlay({.labels = {1}}, std::nullopt),
                          spacing, is_2d, tolerance);
}

}  // namespace nnunet
