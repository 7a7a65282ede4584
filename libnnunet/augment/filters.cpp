#include <numeric>

#include <utility>
#include "augment/intensity.h"
#include "base/vectorize.h"

namespace nnunet {
namespace {

// output[x] = the sum over i of taps[i] * lines[i][x]. The number of taps must be odd.
NNUNET_VECTORIZED void sum_weighted_lines(std::span<const float> taps, const std::vector<const float*>& lines,
                                          Index value_count, float* __restrict output) {
  constexpr Index kChunkSize = 1024;
  for (Index begin = 0; begin < value_count; begin += kChunkSize) {
    const Index end = std::min(value_count, begin + kChunkSize);
    for (Index x = begin; x < end; ++x) output[x] = taps[0] * lines[0][x];
    for (std::size_t i = 1; i + 1 < taps.size(); i += 2) {
      const float *first_line = lines[i], *second_line = lines[i + 1];
      for (Index x = begin; x < end; ++x) output[x] += taps[i] * first_line[x] + taps[i + 1] * second_line[x];
    }
  }
}

NNUNET_VECTORIZED void interpolate_lines(const float* lower_line, const float* upper_line, float fraction,
                                         Index value_count, float* __restrict output) {
  for (Index x = 0; x < value_count; ++x)
    output[x] = lower_line[x] + fraction * (upper_line[x] - lower_line[x]);
}

}  // namespace

// Filters one reflection-padded slice at a time, so that each axis is one contiguous loop over cached data.
void apply_gaussian_blur(std::span<float> values, const Shape& shape, const std::array<double, 3>& sigma) {
  const auto [depth, height, width] = shape;
  const std::array taps{depth > 1 ? make_gaussian_taps(sigma[0]) : std::vector{1.0F},
                        make_gaussian_taps(sigma[1]), make_gaussian_taps(sigma[2])};
  const Shape radius{std::ssize(taps[0]) / 2, std::ssize(taps[1]) / 2, std::ssize(taps[2]) / 2};
  const Index slice_size = height * width, padded_width = width + 2 * radius[2];
  Buffer<float> padded_slice((height + 2 * radius[1]) * padded_width),
      y_filtered_slice(height * padded_width), xy_filtered_slice(height * padded_width),
      slice_ring_buffer(taps[0].size() * slice_size);
  std::vector<const float*> lines;
  const auto filter_axis = [&](int axis, Index value_count, float* output, auto get_line) {
    lines.clear();
    for (Index i = 0; i <= 2 * radius[axis]; ++i) lines.push_back(get_line(i));
    sum_weighted_lines(taps[axis], lines, value_count, output);
  };
  const auto get_ring_slice = [&](Index z) {
    return slice_ring_buffer.data() + z % std::ssize(taps[0]) * slice_size;
  };
  for (Index z = 0; z < depth + radius[0]; ++z) {
    for (Index y = -radius[1]; z < depth && y < height + radius[1]; ++y) {
      const float* row = values.data() + z * slice_size + reflect_index(y, height, false) * width;
      float* output = padded_slice.data() + (y + radius[1]) * padded_width + radius[2];
      std::copy_n(row, width, output);
      for (Index x = 1; x <= radius[2]; ++x) {
        output[-x] = row[reflect_index(-x, width, false)];
        output[width - 1 + x] = row[reflect_index(width - 1 + x, width, false)];
      }
    }
    if (z < depth) {
      filter_axis(1, height * padded_width, y_filtered_slice.data(),
                  [&](Index i) { return padded_slice.data() + i * padded_width; });
      filter_axis(2, height * padded_width - 2 * radius[2], xy_filtered_slice.data(),
                  [&](Index i) { return y_filtered_slice.data() + i; });
      for (Index y = 0; y < height; ++y)
        std::copy_n(xy_filtered_slice.data() + y * padded_width, width, get_ring_slice(z) + y * width);
    }
    const Index output_z = z - radius[0];
    if (output_z >= 0)
      filter_axis(0, slice_size, values.data() + output_z * slice_size, [&](Index i) {
        return get_ring_slice(reflect_index(output_z + i - radius[0], depth, false));
      });
  }
}

// Interpolates along x, then y, then z. A row or slice that several outputs need is computed once.
void simulate_low_resolution(std::span<float> values, const Shape& shape, const float* interpolation_table) {
  const auto [depth, height, width] = shape;
  const float *z_table = interpolation_table, *y_table = z_table + 3 * depth, *x_table = y_table + 3 * height;
  std::vector<std::int32_t> left_indices(width), right_indices(width);
  std::vector<float> fraction(width);
  for (Index x = 0; x < width; ++x) {
    left_indices[x] = static_cast<std::int32_t>(x_table[3 * x]);
    right_indices[x] = static_cast<std::int32_t>(x_table[3 * x + 1]);
    fraction[x] = x_table[3 * x + 2];
  }
  // Calls compute_line(source_index, line) once for each source line that `table` references, and
  // interpolates between pairs of these lines into `output`.
  const auto interpolate_axis = [](const float* table, Index line_count, Index length,
                                   Buffer<float>& line_buffer, float* output, auto compute_line) {
    std::array<Index, 2> cached_indices{-1, -1};
    std::array lines{line_buffer.data(), line_buffer.data() + length};
    for (Index i = 0; i < line_count; ++i, table += 3) {
      const std::array source_indices{static_cast<Index>(table[0]), static_cast<Index>(table[1])};
      if (cached_indices[1] == source_indices[0] && cached_indices[0] != source_indices[0]) {
        std::swap(cached_indices[0], cached_indices[1]);
        std::swap(lines[0], lines[1]);
      }
      for (int side = 0; side < (source_indices[0] == source_indices[1] ? 1 : 2); ++side) {
        if (std::exchange(cached_indices[side], source_indices[side]) != source_indices[side])
          compute_line(source_indices[side], lines[side]);
      }
      interpolate_lines(lines[0], lines[source_indices[0] == source_indices[1] ? 0 : 1], table[2], length,
                        output + i * length);
    }
  };
  const Buffer<float> source(values.begin(), values.end());
  Buffer<float> rows(2 * width), slices(2 * height * width);
  interpolate_axis(z_table, depth, height * width, slices, values.data(), [&](Index z, float* slice) {
    interpolate_axis(y_table, height, width, rows, slice, [&](Index y, float* __restrict row) {
      const float* source_row = source.data() + (z * height + y) * width;
      for (Index x = 0; x < width; ++x)
        row[x] = source_row[left_indices[x]] +
                 fraction[x] * (source_row[right_indices[x]] - source_row[left_indices[x]]);
    });
  });
}

void apply_median_filter(std::span<float> values, const Shape& shape, Index window_size) {
  const Image source(1, shape, Buffer<float>(values.begin(), values.end()));
  const Index window_depth = shape[0] > 1 ? window_size : 1;
  std::vector<const float*> rows(window_depth * window_size);
  std::vector<float> window_values(rows.size() * window_size);
  for (Index row = 0; row < shape[0] * shape[1]; ++row) {
    for (Index i = 0; i < std::ssize(rows); ++i) {
      rows[i] = source.get_row(
          0, reflect_index(row / shape[1] + i / window_size - window_depth / 2, shape[0], true),
          reflect_index(row % shape[1] + i % window_size - window_size / 2, shape[1], true));
    }
    for (Index x = 0; x < shape[2]; ++x) {
      auto it = window_values.begin();
      for (Index i = 0; i < window_size; ++i) {
        it = std::ranges::transform(rows, it,
                                    [column = reflect_index(x + i - window_size / 2, shape[2], true)](
                                        const float* line) { return line[column]; })
                 .out;
      }
      std::ranges::nth_element(window_values, window_values.begin() + std::ssize(window_values) / 2);
      values[row * shape[2] + x] = window_values[window_values.size() / 2];
    }
  }
}

}  // namespace nnunet
