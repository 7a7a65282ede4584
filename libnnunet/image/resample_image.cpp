// Separable interpolation of intensities. Each pass processes many parallel lines, one per SIMD lane.
#include <cmath>
#include <numeric>

#include "base/vectorize.h"
#include "image/resample.h"
#include "runtime/parallel.h"

namespace nnunet {
namespace {

constexpr Index kLinesPerGroup = 128;  // lines resampled together
constexpr Index kMargin = 2;           // spline coefficients needed past each end

// Element i of line j is at data[i * stride + j].
template <class T>
struct StridedLines {
  T* data;
  Index stride;
  T* operator[](Index i) const { return data + i * stride; }
};

// Computes the cubic B-spline coefficients of `line_count` lines, each extended infinitely by its edge
// values.
NNUNET_VECTORIZED void compute_spline_coefficients(StridedLines<const float> input, Index length,
                                                   Index line_count, StridedLines<float> output) {
  constexpr float kPole = -0.26794919243112270F;
  const Index last_index = length + 2 * kMargin - 1;
  for (Index j = 0; j < line_count; ++j) output[0][j] = input[0][j] * (6 / (1 - kPole));
  for (Index i = 1; i <= last_index; ++i) {
    const float* values = input[std::clamp<Index>(i - kMargin, 0, length - 1)];
    for (Index j = 0; j < line_count; ++j) output[i][j] = 6 * values[j] + kPole * output[i - 1][j];
  }
  for (Index j = 0; j < line_count; ++j) {
    const float steady_state = input[length - 1][j] * (6 / (1 - kPole));
    output[last_index][j] =
        -kPole * (steady_state / (1 - kPole) + (output[last_index][j] - steady_state) / (1 - kPole * kPole));
  }
  for (Index i = last_index - 1; i >= 0; --i) {
    for (Index j = 0; j < line_count; ++j) output[i][j] = kPole * (output[i + 1][j] - output[i][j]);
  }
}

NNUNET_VECTORIZED void interpolate_lines(StridedLines<const float> input, const AxisTable& table,
                                         Index line_count, StridedLines<float> output) {
  for (Index i = 0; i < table.size(); ++i) {
    const auto t = static_cast<float>(table.fractions[i]);
    float* __restrict output_row = output[i];
    if (table.order != 3) {
      const float *lower_row = input[table.indices[i]], *upper_row = input[table.get_next_index(i)];
      for (Index j = 0; j < line_count; ++j) output_row[j] = lower_row[j] + t * (upper_row[j] - lower_row[j]);
      continue;
    }
    const float s = 1 - t, w0 = s * s * s / 6, w3 = t * t * t / 6, w1 = (t * t * (t - 2) * 3 + 4) / 6,
                w2 = 1 - w0 - w1 - w3;
    const Index first_index = table.indices[i] - 1 + kMargin;
    const float *a = input[first_index], *b = input[first_index + 1], *c = input[first_index + 2],
                *d = input[first_index + 3];
    for (Index j = 0; j < line_count; ++j) output_row[j] = w0 * a[j] + w1 * b[j] + w2 * c[j] + w3 * d[j];
  }
}

void resample_lines(StridedLines<const float> input, const AxisTable& table, Index line_count,
                    StridedLines<float> output, Buffer<float>& scratch) {
  if (table.order != 3) return interpolate_lines(input, table, line_count, output);
  scratch.resize((table.input_size + 2 * kMargin) * line_count);
  compute_spline_coefficients(input, table.input_size, line_count, {scratch.data(), line_count});
  interpolate_lines({scratch.data(), line_count}, table, line_count, output);
}

NNUNET_VECTORIZED void transpose_matrix(const float* __restrict input, Index row_count, Index column_count,
                                        float* __restrict output) {
  constexpr Index kBlockSize = 16;
  for (Index c0 = 0; c0 < column_count; c0 += kBlockSize) {
    for (Index r0 = 0; r0 < row_count; r0 += kBlockSize) {
      for (Index c = c0; c < std::min(column_count, c0 + kBlockSize); ++c) {
        for (Index r = r0; r < std::min(row_count, r0 + kBlockSize); ++r)
          output[c * row_count + r] = input[r * column_count + c];
      }
    }
  }
}

struct ValueRange {
  float min_value = INFINITY, max_value = -INFINITY;
};

NNUNET_VECTORIZED ValueRange extend_range(ValueRange range, std::span<const float> values) {
  float low = range.min_value, high = range.max_value;
  const float* data = values.data();
  const Index value_count = std::ssize(values);
#pragma omp simd reduction(min : low) reduction(max : high)
  for (Index i = 0; i < value_count; ++i) {
    low = data[i] < low ? data[i] : low;
    high = data[i] > high ? data[i] : high;
  }
  return {low, high};
}

NNUNET_VECTORIZED void clamp_to_range(std::span<float> values, ValueRange range) {
  for (float& value : values) value = std::min(std::max(value, range.min_value), range.max_value);
}

// Calls visit(slice, run) on the contiguous runs of each slice along `axis`. If `axis` is -1, the whole array
// is one slice.
template <class T, class Visit>
void for_each_slice(T* values, const Shape& shape, int axis, Visit visit) {
  const Index slice_count = axis < 0 ? 1 : shape[axis];
  const Index run_length = std::reduce(shape.begin() + axis + 1, shape.end(), Index{1}, std::multiplies());
  for (Index offset = 0; offset < compute_voxel_count(shape); offset += run_length)
    visit(offset / run_length % slice_count, std::span(values + offset, run_length));
}

void resample_channel(const float* input, const Resampling& resampling, float* output) {
  const int separate_axis = resampling.separate_axis;
  Shape shape = resampling.get_input_shape();
  std::vector<ValueRange> ranges(separate_axis < 0 ? 1 : shape[separate_axis]);
  for_each_slice(input, shape, separate_axis,
                 [&](Index slice, auto run) { ranges[slice] = extend_range(ranges[slice], run); });

  // Axes are sorted by scale factor, which keeps the intermediate arrays small. The separate axis is last.
  std::vector<int> pass_axes;
  for (int axis = 0; axis < 3; ++axis) {
    if (!resampling.axes[axis].is_identity()) pass_axes.push_back(axis);
  }
  std::ranges::stable_sort(pass_axes, {}, [&](int axis) {
    return axis == separate_axis
               ? INFINITY
               : static_cast<double>(resampling.axes[axis].size()) / static_cast<double>(shape[axis]);
  });

  Buffer<float> current_buffer;
  for (std::size_t pass = 0; pass < pass_axes.size(); ++pass) {
    const int axis = pass_axes[pass];
    const Shape input_shape = shape;
    shape[axis] = resampling.axes[axis].size();
    const bool is_last_pass = pass + 1 == pass_axes.size();
    Buffer<float> next_buffer(is_last_pass ? 0 : compute_voxel_count(shape));
    float* pass_output = is_last_pass ? output : next_buffer.data();
    resample_axis(pass == 0 ? input : current_buffer.data(), input_shape, axis, resampling.axes[axis],
                  pass_output);
    // Clamps spline overshoot to the value range of the channel or, with a separate axis, of the slice.
    if (axis != separate_axis && (is_last_pass || pass_axes[pass + 1] == separate_axis)) {
      for_each_slice(pass_output, shape, separate_axis,
                     [&](Index slice, auto run) { clamp_to_range(run, ranges[slice]); });
    }
    current_buffer = std::move(next_buffer);
  }
}

}  // namespace

void resample_axis(const float* input, const Shape& shape, int axis, const AxisTable& table, float* output) {
  const Index inner_size = std::reduce(shape.begin() + axis + 1, shape.end(), Index{1}, std::multiplies());
  const Index outer_size = compute_voxel_count(shape) / (inner_size * shape[axis]);
  const Index lines_per_task = std::max<Index>(kLinesPerGroup, (1 << 16) / table.input_size);
  if (inner_size > 1) {
    const Index group_count = ceil_div(inner_size, kLinesPerGroup);
    parallel_for_chunks(
        outer_size * group_count, lines_per_task / std::min(inner_size, kLinesPerGroup),
        [&](Index begin, Index end) {
          Buffer<float> scratch;
          for (Index task_index = begin; task_index < end; ++task_index) {
            const Index plane = task_index / group_count,
                        first_index = task_index % group_count * kLinesPerGroup;
            resample_lines({input + plane * table.input_size * inner_size + first_index, inner_size}, table,
                           std::min(kLinesPerGroup, inner_size - first_index),
                           {output + plane * table.size() * inner_size + first_index, inner_size}, scratch);
          }
        });
    return;
  }
  constexpr Index kRowsPerBlock = 16;  // small enough for the transposed block to fit in the L1 cache
  parallel_for_chunks(outer_size, lines_per_task, [&](Index begin, Index end) {
    Buffer<float> transposed_input(table.input_size * kRowsPerBlock),
        transposed_output(table.size() * kRowsPerBlock), scratch;
    for (Index row = begin; row < end; row += kRowsPerBlock) {
      const Index line_count = std::min(kRowsPerBlock, end - row);
      transpose_matrix(input + row * table.input_size, line_count, table.input_size, transposed_input.data());
      resample_lines({transposed_input.data(), line_count}, table, line_count,
                     {transposed_output.data(), line_count}, scratch);
      transpose_matrix(transposed_output.data(), table.size(), line_count, output + row * table.size());
    }
  });
}

Image resample_volume(Image image, const Resampling& resampling) {
  if (image.shape == resampling.get_output_shape()) return image;
  Image result(image.channel_count, resampling.get_output_shape());
  for (Index c = 0; c < image.channel_count; ++c)
    resample_channel(image.get_channel(c).data(), resampling, result.get_channel(c).data());
  return result;
}

}  // namespace nnunet
