// Computes the surface area of each marching-cubes pattern without a lookup table: the intersected cube edges
// are joined into loops face by face, and each loop is triangulated.
#include <algorithm>
#include <bit>
#include <cmath>
#include <map>

#include "evaluate/surface.h"

namespace nnunet {
namespace {

using Vertex = std::array<double, 3>;
using Edge = std::pair<int, int>;  // adjacent cube corners: (inside the mask, outside the mask)
using Triangle = std::array<Vertex, 3>;

Vertex compute_edge_midpoint(const Edge& edge) {
  const auto get_coordinate = [&](int bit) {
    return (((edge.first >> bit) & 1) + ((edge.second >> bit) & 1)) / 2.0;
  };
  return {get_coordinate(2), get_coordinate(1), get_coordinate(0)};
}

double compute_total_area(std::span<const Triangle> triangles, const Spacing& spacing) {
  double total_area = 0;
  for (const auto& [a, b, c] : triangles) {
    const auto get_normal_component = [&](int i, int j) {
      return spacing[i] * spacing[j] * ((b[i] - a[i]) * (c[j] - a[j]) - (b[j] - a[j]) * (c[i] - a[i]));
    };
    total_area +=
        std::hypot(get_normal_component(0, 1), get_normal_component(1, 2), get_normal_component(2, 0)) / 2;
  }
  return total_area;
}

// Returns the line segments in which the surface intersects the cube face whose coordinate along `axis` is
// `side`. Inside corners that are only diagonally adjacent stay disconnected.
std::vector<std::pair<Edge, Edge>> compute_face_segments(unsigned pattern, int axis, int side) {
  const int u = 1 << ((axis + 1) % 3), v = 1 << ((axis + 2) % 3), base = side << axis;
  std::array face_corners{base, base | u, base | u | v, base | v};
  if (side == 1) std::ranges::reverse(face_corners);
  const auto is_inside = [&](int i) { return ((pattern >> face_corners[i % 4]) & 1) != 0; };
  std::vector<std::pair<Edge, Edge>> segments;
  for (int i = 0; i < 4; ++i) {
    if (is_inside(i) || !is_inside(i + 1)) continue;
    int last_inside = i + 1;
    while (is_inside(last_inside + 1)) ++last_inside;
    segments.emplace_back(Edge{face_corners[(i + 1) % 4], face_corners[i]},
                          Edge{face_corners[last_inside % 4], face_corners[(last_inside + 1) % 4]});
  }
  return segments;
}

// Returns the triangulation of `loop` with the largest area in a unit cube, which matches the classic
// marching-cubes table.
std::vector<Triangle> triangulate_loop(std::span<const Vertex> loop) {
  std::vector<Triangle> best_triangles;
  for (std::size_t apex = 1; apex + 1 < loop.size(); ++apex) {
    std::vector<Triangle> triangles = triangulate_loop(loop.first(apex + 1));
    std::ranges::copy(triangulate_loop(loop.subspan(apex)), std::back_inserter(triangles));
    triangles.push_back({loop.front(), loop[apex], loop.back()});
    if (compute_total_area(triangles, {1, 1, 1}) > compute_total_area(best_triangles, {1, 1, 1}) + 1e-9)
      best_triangles = triangles;
  }
  return best_triangles;
}

std::vector<Triangle> triangulate_pattern(unsigned pattern) {
  if (std::popcount(pattern) > 4) pattern = ~pattern & 255;
  std::map<Edge, Edge> next_edges;
  for (int face = 0; face < 6; ++face) {
    for (const auto& [start_edge, end_edge] : compute_face_segments(pattern, face / 2, face % 2))
      next_edges[start_edge] = end_edge;
  }
  std::vector<Triangle> triangles;
  while (!next_edges.empty()) {
    std::vector<Vertex> loop;
    for (auto node = next_edges.extract(next_edges.begin()); !node.empty();
         node = next_edges.extract(node.mapped()))
      loop.push_back(compute_edge_midpoint(node.key()));
    std::ranges::copy(triangulate_loop(loop), std::back_inserter(triangles));
  }
  return triangles;
}

}  // namespace

std::array<double, 256> compute_patch_areas(const Spacing& spacing, bool is_2d) {
  static const auto triangles_by_pattern = [] {
    std::array<std::vector<Triangle>, 256> table;
    for (unsigned pattern = 0; pattern < 256; ++pattern) table[pattern] = triangulate_pattern(pattern);
    return table;
  }();
  std::array<double, 256> areas{};
  for (unsigned pattern = 0; pattern < 256; ++pattern) {
    if (!is_2d) {
      areas[pattern] = compute_total_area(triangles_by_pattern[pattern], spacing);
      continue;
    }
    for (const auto& [start_edge, end_edge] : compute_face_segments(pattern, 2, 0)) {
      areas[pattern] += std::hypot(
          (compute_edge_midpoint(start_edge)[1] - compute_edge_midpoint(end_edge)[1]) * spacing[1],
          (compute_edge_midpoint(start_edge)[2] - compute_edge_midpoint(end_edge)[2]) * spacing[2]);
    }
  }
  return areas;
}

}  // namespace nnunet
