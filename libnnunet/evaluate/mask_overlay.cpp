#include "evaluate/mask_overlay.h"

#include <algorithm>
#include <deque>

namespace nnunet {
namespace {

constexpr std::uint8_t kBothMasks = MaskOverlay::kTruth | MaskOverlay::kPrediction;

// A scanline flood fill along x. Unlike find_connected_components it stores only the pending runs, because a
// noisy mask has millions of runs.
class FloodFill {
 public:
  FloodFill(Volume<std::uint8_t>& bits, std::uint8_t mask_bit)
      : bits_(bits), mask_bit_(mask_bit), visited_bit_(static_cast<std::uint8_t>(mask_bit << 2)) {}

  bool is_unvisited(Index voxel) const {
    return (bits_.values[voxel] & (mask_bit_ | visited_bit_)) == mask_bit_;
  }

  // Returns whether the component overlaps the other mask.
  bool visit_component(Index seed) {
    const auto [depth, height, width] = bits_.shape;
    has_overlap_ = false;
    for (visit_run(seed); !pending_runs_.empty();) {
      const Index start = pending_runs_.front(), row = start / width, begin = start % width;
      pending_runs_.pop_front();
      Index end = begin;
      while (end < width && (bits_.values[row * width + end] & mask_bit_) != 0) ++end;
      for (Index z = std::max<Index>(row / height - 1, 0); z < std::min(row / height + 2, depth); ++z) {
        for (Index y = std::max<Index>(row % height - 1, 0); y < std::min(row % height + 2, height); ++y) {
          const Index offset = (z * height + y) * width, last_voxel = offset + std::min(end, width - 1);
          for (Index voxel = offset + std::max<Index>(begin - 1, 0); voxel <= last_voxel; ++voxel) {
            if (is_unvisited(voxel)) visit_run(voxel);
          }
        }
      }
    }
    return has_overlap_;
  }

 private:
  void visit_run(Index voxel) {
    const Index row_begin = voxel - voxel % bits_.shape[2];
    while (voxel > row_begin && is_unvisited(voxel - 1)) --voxel;
    pending_runs_.push_back(voxel);
    for (; voxel < row_begin + bits_.shape[2] && is_unvisited(voxel); ++voxel) {
      has_overlap_ = has_overlap_ || (bits_.values[voxel] & kBothMasks) == kBothMasks;
      bits_.values[voxel] |= visited_bit_;
    }
  }

  Volume<std::uint8_t>& bits_;
  std::uint8_t mask_bit_, visited_bit_;
  bool has_overlap_ = false;
  std::deque<Index> pending_runs_;
};

}  // namespace

OverlayBuilder::OverlayBuilder(const Mask& truth, const Mask& prediction)
    : truth_(truth), prediction_(prediction) {
  const Shape& shape = truth.shape;
  for (const Mask* mask : {&truth, &prediction}) {
    for (Index row = 0; row < shape[0] * shape[1]; ++row) {
      const Index z = row / shape[1], y = row % shape[1];
      for_each_run(std::span(mask->get_row(0, z, y), shape[2]), [&](Label label, Index begin, Index end) {
        auto& planes = occupied_planes_[label];
        for (int axis = 0; axis < 3 && planes[2].empty(); ++axis) planes[axis].resize(shape[axis]);
        planes[0][z] = planes[1][y] = 1;
        std::fill(planes[2].begin() + begin, planes[2].begin() + end, 1);
      });
    }
  }
}

MaskOverlay OverlayBuilder::build_overlay(const Target& target, std::optional<int> ignore_label) const {
  MaskOverlay overlay;
  std::vector<std::uint8_t> is_target(1 << 16);
  std::vector<const std::array<std::vector<std::uint8_t>, 3>*> label_planes;
  for (const auto& [label, planes] : occupied_planes_) {
    if (!target.contains(label)) continue;
    is_target[static_cast<std::uint16_t>(label)] = 1;
    label_planes.push_back(&planes);
  }
  Shape shape{};
  for (int axis = 0; axis < 3; ++axis) {
    std::vector<Index>& indices = overlay.plane_indices[axis];
    for (Index i = 0; i < truth_.shape[axis]; ++i) {
      if (std::ranges::none_of(label_planes, [&](const auto* planes) { return (*planes)[axis][i] != 0; }))
        continue;
      if (!indices.empty() && indices.back() + 1 < i) indices.push_back(indices.back() + 1);
      indices.push_back(i);
    }
    if (indices.empty()) indices = {0};
    shape[axis] = std::ssize(indices);
  }
  overlay.bits = {1, shape};
  const auto& [slices, rows, columns] = overlay.plane_indices;
  std::uint8_t* bits = overlay.bits.values.data();
  for (const Index z : slices) {
    for (const Index y : rows) {
      const Label *truth = truth_.get_row(0, z, y), *prediction = prediction_.get_row(0, z, y);
      for (const Index x : columns) {
        const int is_predicted =
            truth[x] == ignore_label ? 0 : is_target[static_cast<std::uint16_t>(prediction[x])];
        *bits++ = is_target[static_cast<std::uint16_t>(truth[x])] * MaskOverlay::kTruth |
                  is_predicted * MaskOverlay::kPrediction;
      }
    }
  }
  return overlay;
}

ComponentCounts count_components(MaskOverlay& overlay, std::uint8_t mask_bit) {
  ComponentCounts counts;
  FloodFill flood_fill(overlay.bits, mask_bit);
  for (Index voxel = 0, voxel_count = overlay.bits.get_voxel_count(); voxel < voxel_count; ++voxel) {
    if (!flood_fill.is_unvisited(voxel)) continue;
    ++counts.total_count;
    counts.overlapping_count += flood_fill.visit_component(voxel) ? 1 : 0;
  }
  return counts;
}

}  // namespace nnunet
