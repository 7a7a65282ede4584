// The per-voxel definition of the intensity transforms. A transform is a sequence of passes, each of which
// reads one copy of a channel and writes another. Compiled for both the CPU and the GPU; the CPU also has
// optimized versions of the common passes.
#pragma once

#include <cmath>
#include <numbers>

#include "base/host_device.h"
#include "tensor/volume.h"

namespace nnunet {

struct Moments {
  float min_value, max_value, mean, standard_deviation;
};

// Reflects index `i` into [0, length). The reflection repeats the edge voxel only if `repeat_edge`.
template <class Int>
NNUNET_HOST_DEVICE Int reflect_index(Int i, Int length, bool repeat_edge) {
  const Int edge_offset = repeat_edge ? 1 : 0;
  while (length > 1 && (i < 0 || i >= length))
    i = i < 0 ? -i - edge_offset : 2 * length - 2 + edge_offset - i;
  return length > 1 ? i : 0;
}

// Constants of the hash that generates noise from a voxel's index.
inline constexpr std::uint32_t kNoiseIncrement = 0x9e3779b9, kNoiseFirstMultiplier = 0x21f0aaad,
                               kNoiseSecondMultiplier = 0x735a2d97;
inline constexpr float kMinDivisor = 1e-7F;  // the minimum divisor; smaller values count as 0

struct ClampedLinearMap {
  float scale, shift, min_value = -INFINITY, max_value = INFINITY;

  NNUNET_HOST_DEVICE float operator()(float value) const {
    return fminf(fmaxf(value * scale + shift, min_value), max_value);
  }
};

using Voxel = std::array<int, 3>;

struct ChannelView {
  const float* values;
  Voxel size;

  NNUNET_HOST_DEVICE int get_index(const Voxel& voxel) const {
    return (voxel[0] * size[1] + voxel[1]) * size[2] + voxel[2];
  }
  NNUNET_HOST_DEVICE float operator[](const Voxel& voxel) const { return values[get_index(voxel)]; }
  NNUNET_HOST_DEVICE float get_reflected(Voxel voxel, bool repeat_edge) const {
    for (int axis = 0; axis < 3; ++axis) voxel[axis] = reflect_index(voxel[axis], size[axis], repeat_edge);
    return (*this)[voxel];
  }
};

struct VoxelPass {
  enum class Kind : std::uint8_t {
    multiply,
    add,
    contrast,
    unclipped_contrast,
    // Restores the mean and standard deviation of the previous pass's input. `value` is the sign, 1 or -1.
    restore_moments,
    power,
    inverted_power,
    noise,
    blur,  // along `axis`; the table has 2 * radius + 1 taps
    // The table has (lower index, upper index, fraction) for each z, then each y, then each x.
    low_resolution,
    median,
    sharpen,
    // Copies its input. The next pass receives the moments of the box only.
    measure_box,
    fill_box,
    // The table has the Gaussian's profiles along z, y and x, then a scale and a shift.
    add_gaussian,
    local_power,
  };

  Kind kind;
  float value = 0;
  int axis = 0, radius = 0;
  std::uint64_t seed = 0;
  Voxel begin{}, end{};    // for measure_box and fill_box
  Index table_offset = 0;  // the start of this pass's table within `tables`

  NNUNET_HOST_DEVICE bool is_in_box(const Voxel& voxel) const {
    return voxel[0] >= begin[0] && voxel[0] < end[0] && voxel[1] >= begin[1] && voxel[1] < end[1] &&
           voxel[2] >= begin[2] && voxel[2] < end[2];
  }
  NNUNET_HOST_DEVICE bool is_linear() const { return kind <= Kind::restore_moments; }
  NNUNET_HOST_DEVICE bool needs_moments() const {
    return (kind >= Kind::contrast && kind <= Kind::inverted_power) || kind == Kind::fill_box ||
           kind == Kind::local_power;
  }

  // For a linear pass, returns the whole transform. For the others, returns the map of the input range to [0,
  // 1].
  NNUNET_HOST_DEVICE ClampedLinearMap get_linear_map(const Moments& moments,
                                                     const Moments& previous_moments) const {
    if (kind == Kind::multiply) return {value, 0};
    if (kind == Kind::add) return {1, value};
    if (kind == Kind::contrast)
      return {value, moments.mean * (1 - value), moments.min_value, moments.max_value};
    if (kind == Kind::unclipped_contrast) return {value, moments.mean * (1 - value)};
    if (kind == Kind::restore_moments) {
      const float scale =
          value * previous_moments.standard_deviation / fmaxf(moments.standard_deviation, kMinDivisor);
      return {scale, previous_moments.mean - scale * moments.mean};
    }
    const float scale = 1 / fmaxf(moments.max_value - moments.min_value, kMinDivisor);
    return kind == Kind::inverted_power ? ClampedLinearMap{-scale, scale * moments.max_value}
                                        : ClampedLinearMap{scale, -scale * moments.min_value};
  }

  // Returns the output at `voxel`. `moments` are those of `input`, and `previous_moments` those of the
  // previous pass's input.
  NNUNET_HOST_DEVICE float compute_voxel(const ChannelView& input, const Voxel& voxel, const float* tables,
                                         const Moments& moments, const Moments& previous_moments) const {
    const float input_value = input[voxel];
    switch (kind) {
      case Kind::power:
      case Kind::inverted_power:
        return apply_power(get_linear_map(moments, previous_moments)(input_value));
      case Kind::noise:
        return input_value +
               value * sqrtf(-2 * logf(hash_to_uniform(input.get_index(voxel), seed))) *
                   cosf(std::numbers::pi_v<float> * hash_to_uniform(input.get_index(voxel), seed >> 32));
      case Kind::blur:
        return compute_blur(input, voxel, tables + table_offset);
      case Kind::low_resolution:
        return interpolate_low_resolution(input, voxel, tables + table_offset);
      case Kind::median:
        return compute_median(input, voxel);
      case Kind::sharpen:
        return input_value + value * compute_laplacian(input, voxel);
      case Kind::measure_box:
        return input_value;
      case Kind::fill_box:
        return is_in_box(voxel) ? moments.mean : input_value;
      case Kind::add_gaussian:
        return input_value + value * evaluate_gaussian(input.size, voxel, tables + table_offset);
      case Kind::local_power:
        return input_value + evaluate_gaussian(input.size, voxel, tables + table_offset) *
                                 (apply_power(get_linear_map(moments, previous_moments)(input_value)) *
                                      fmaxf(moments.max_value - moments.min_value, kMinDivisor) +
                                  moments.min_value - input_value);
      default:
        return get_linear_map(moments, previous_moments)(input_value);
    }
  }

 private:
  NNUNET_HOST_DEVICE float apply_power(float base) const {
    return base > kMinDivisor ? expf(value * logf(base)) : 0;
  }

  // Returns a uniform random value in (0, 1].
  NNUNET_HOST_DEVICE static float hash_to_uniform(std::uint32_t position, std::uint64_t key) {
    std::uint32_t bits = position * kNoiseIncrement + static_cast<std::uint32_t>(key);
    bits = (bits ^ (bits >> 16)) * kNoiseFirstMultiplier;
    bits = (bits ^ (bits >> 15)) * kNoiseSecondMultiplier;
    return static_cast<float>((bits >> 8) + 1) * 0x1p-24F;
  }

  NNUNET_HOST_DEVICE float compute_blur(const ChannelView& input, const Voxel& voxel,
                                        const float* taps) const {
    float sum = 0;
    for (int i = -radius; i <= radius; ++i) {
      sum += taps[i + radius] *
             input.get_reflected({voxel[0] + (axis == 0 ? i : 0), voxel[1] + (axis == 1 ? i : 0),
                                  voxel[2] + (axis == 2 ? i : 0)},
                                 false);
    }
    return sum;
  }

  NNUNET_HOST_DEVICE static float interpolate_low_resolution(const ChannelView& input, const Voxel& voxel,
                                                             const float* interpolation_table) {
    const float *z = interpolation_table + Index{3} * voxel[0],
                *y = interpolation_table + Index{3} * (input.size[0] + voxel[1]),
                *x = interpolation_table + Index{3} * (input.size[0] + input.size[1] + voxel[2]);
    const auto get_weight = [](const float* entry, int neighbor_index) {
      return neighbor_index != 0 ? entry[2] : 1 - entry[2];
    };
    float sum = 0;
    for (int i = 0; i < 8; ++i) {
      sum += get_weight(z, i / 4) * get_weight(y, i / 2 % 2) * get_weight(x, i % 2) *
             input[{static_cast<int>(z[i / 4]), static_cast<int>(y[i / 2 % 2]), static_cast<int>(x[i % 2])}];
    }
    return sum;
  }

  // Selects the median without storing the window: tightens the bounds around `candidate` until that has the
  // middle rank.
  NNUNET_HOST_DEVICE float compute_median(const ChannelView& input, const Voxel& voxel) const {
    const int window_size = static_cast<int>(value), window_depth = input.size[0] > 1 ? window_size : 1;
    const int median_rank = window_depth * window_size * window_size / 2;
    for (float lower_limit = -INFINITY, upper_limit = INFINITY, candidate = input[voxel];;) {
      int less_count = 0, equal_count = 0;
      float smaller_candidate = candidate, larger_candidate = candidate;
      for (int z = voxel[0] - window_depth / 2; z < voxel[0] - window_depth / 2 + window_depth; ++z) {
        for (int y = voxel[1] - window_size / 2; y < voxel[1] - window_size / 2 + window_size; ++y) {
          for (int x = voxel[2] - window_size / 2; x < voxel[2] - window_size / 2 + window_size; ++x) {
            const float neighbor_value = input.get_reflected({z, y, x}, true);
            less_count += neighbor_value < candidate ? 1 : 0;
            equal_count += neighbor_value == candidate ? 1 : 0;
            smaller_candidate = neighbor_value > lower_limit && neighbor_value < candidate
                                    ? neighbor_value
                                    : smaller_candidate;
            larger_candidate = neighbor_value < upper_limit && neighbor_value > candidate ? neighbor_value
                                                                                          : larger_candidate;
          }
        }
      }
      const float next_candidate = median_rank < less_count                  ? smaller_candidate
                                   : median_rank >= less_count + equal_count ? larger_candidate
                                                                             : candidate;
      if (!(next_candidate < candidate || next_candidate > candidate)) return candidate;
      (next_candidate < candidate ? upper_limit : lower_limit) = candidate;
      candidate = next_candidate;
    }
  }

  NNUNET_HOST_DEVICE static float compute_laplacian(const ChannelView& input, const Voxel& voxel) {
    float sum = 6 * input[voxel];
    for (int i = 0; i < 6; ++i) {
      Voxel neighbor = voxel;
      neighbor[i / 2] += i % 2 == 0 ? -1 : 1;
      sum -= input.get_reflected(neighbor, true);
    }
    return sum;
  }

  NNUNET_HOST_DEVICE static float evaluate_gaussian(const Voxel& size, const Voxel& voxel,
                                                    const float* profiles) {
    const float *y = profiles + size[0], *x = y + size[1], *scale_and_shift = x + size[2];
    return profiles[voxel[0]] * y[voxel[1]] * x[voxel[2]] * scale_and_shift[0] + scale_and_shift[1];
  }
};

}  // namespace nnunet
