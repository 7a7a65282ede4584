#include "image/grid.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace nnunet {
namespace {

// Letter 2i names the direction of world axis i, and letter 2i+1 its opposite.
constexpr std::string_view kOrientationLetters = "LRPASI";

double compute_dot_product(const Point& a, const Point& b) { return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]; }

// Matches `axes` to `target_axes` greedily, in descending order of the absolute cosine between them.
AxisOrder find_closest_axis_order(const std::array<Point, 3>& axes, const std::array<Point, 3>& target_axes) {
  AxisOrder order{{-1, -1, -1}};
  for (int iteration = 0; iteration < 3; ++iteration) {
    int target_axis = -1, source_axis = -1;
    double best_cosine = 0;
    for (int t = 2; t >= 0; --t) {
      for (int s = 2; s >= 0; --s) {
        if (order.source_axes[t] >= 0 || std::ranges::contains(order.source_axes, s)) continue;
        const double cosine = compute_dot_product(axes[s], target_axes[t]);
        if (target_axis < 0 || std::abs(cosine) > std::abs(best_cosine))
          std::tie(target_axis, source_axis, best_cosine) = std::tuple(t, s, cosine);
      }
    }
    order.source_axes[target_axis] = source_axis;
    order.is_flipped[target_axis] = best_cosine < 0;
  }
  return order;
}

}  // namespace

Point Grid::compute_physical_point(const std::array<double, 3>& index) const {
  Point point = origin;
  for (int axis = 0; axis < 3; ++axis) {
    for (int i = 0; i < 3; ++i) point[i] += index[axis] * spacing[axis] * directions[axis][i];
  }
  return point;
}

void check_grid(const Grid& grid) {
  for (const double spacing : grid.spacing)
    require(std::isfinite(spacing) && spacing > 0,
            "spacing is {} (z, y, x); expected positive, finite values", grid.spacing);
  const Point corner = grid.compute_physical_point({1, 1, 1});
  require(!grid.has_position || std::isfinite(compute_dot_product(corner, corner)),
          "origin {} or direction {} is not finite", grid.origin, grid.directions);
}

Grid reorder_axes(const Grid& grid, const AxisOrder& order) {
  if (order == AxisOrder{}) return grid;
  Grid result{order.permute_values(grid.shape),
              order.permute_values(grid.spacing),
              grid.origin,
              order.permute_values(grid.directions),
              grid.dimension_count,
              grid.has_position};
  std::array<double, 3> corner{};
  for (int axis = 0; axis < 3; ++axis) {
    if (!order.is_flipped[axis]) continue;
    corner[order.source_axes[axis]] = static_cast<double>(result.shape[axis] - 1);
    for (double& component : result.directions[axis]) component = -component;
  }
  result.origin = grid.compute_physical_point(corner);
  return result;
}

std::string get_orientation_code(const Grid& grid) {
  const AxisOrder world_order = find_closest_axis_order(grid.directions, {{{1, 0, 0}, {0, 1, 0}, {0, 0, 1}}});
  std::string letters(3, ' ');
  for (int world_axis = 0; world_axis < 3; ++world_axis) {
    letters[2 - world_order.source_axes[world_axis]] =
        kOrientationLetters[2 * world_axis + (world_order.is_flipped[world_axis] ? 1 : 0)];
  }
  return letters;
}

AxisOrder compute_reorientation(const Grid& grid, const std::string& orientation) {
  std::array<Point, 3> target_axes{};
  std::array<bool, 3> has_world_axis{};
  for (std::size_t i = 0; i < 3 && orientation.size() == 3; ++i) {
    const auto letter_index = kOrientationLetters.find(orientation[i]);
    if (letter_index == std::string_view::npos) break;
    target_axes[2 - i][letter_index / 2] = letter_index % 2 == 0 ? 1 : -1;
    has_world_axis[letter_index / 2] = true;
  }
  require(has_world_axis[0] && has_world_axis[1] && has_world_axis[2],
          "invalid orientation {:?}; expected one letter each of L/R, P/A and S/I, such as RAS or LPS",
          orientation);
  return find_closest_axis_order(grid.directions, target_axes);
}

AxisOrder compute_reorientation(const Grid& grid, const Grid& target) {
  return find_closest_axis_order(grid.directions, target.directions);
}

GridDistance compute_grid_distance(const Grid& a, const Grid& b) {
  GridDistance max_distance;
  for (int corner = 0; corner < 8; ++corner) {
    std::array<double, 3> index{};
    for (int axis = 0; axis < 3; ++axis)
      index[axis] = static_cast<double>(((corner >> axis) & 1) * (a.shape[axis] - 1));
    const Point p = a.compute_physical_point(index), q = b.compute_physical_point(index),
                difference{p[0] - q[0], p[1] - q[1], p[2] - q[2]};
    max_distance.max_millimeters =
        std::max(max_distance.max_millimeters, std::sqrt(compute_dot_product(difference, difference)));
    for (int axis = 0; axis < 3; ++axis) {
      max_distance.max_voxels =
          std::max(max_distance.max_voxels,
                   std::abs(compute_dot_product(difference, a.directions[axis])) / a.spacing[axis]);
    }
  }
  return max_distance;
}

}  // namespace nnunet
