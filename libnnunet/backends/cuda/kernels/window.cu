#include "backends/cuda/kernels/common.cuh"
#include "backends/cuda/kernels/window.h"

namespace nnunet::cuda {
namespace {

// `blockIdx.y` selects the slice, and the threads along x cover its `items_per_slice` items.
dim3 make_slice_grid(Count items_per_slice, int slice_count) {
  return dim3(get_block_count(items_per_slice), slice_count);
}

// The offsets of one tile voxel: in its image slice, in the tile, and in the mirrored tile that the network
// processes. `tile_slice_offset` is its (y, x) offset in slice `blockIdx.y` of the tile.
struct TileVoxel {
  int z;
  Count slice_offset, tile_offset, mirrored_offset;
  bool is_inside;

  __device__ TileVoxel(const SlidingWindowState& window, const Tile& tile, unsigned tile_slice_offset) {
    const Size& patch = window.patch_size;
    const int local_z = blockIdx.y, local_y = tile_slice_offset / patch.x,
              local_x = tile_slice_offset % patch.x;
    const int y = tile.start.y + local_y, x = tile.start.x + local_x;
    z = tile.start.z + local_z;
    is_inside = z >= 0 && z < window.image_size.z && y >= 0 && y < window.image_size.y && x >= 0 &&
                x < window.image_size.x;
    slice_offset = Count{y} * window.image_size.x + x;
    tile_offset = Count{local_z} * patch.y * patch.x + tile_slice_offset;
    mirrored_offset = (Count{tile.flip_z ? patch.z - 1 - local_z : local_z} * patch.y +
                       (tile.flip_y ? patch.y - 1 - local_y : local_y)) *
                          patch.x +
                      (tile.flip_x ? patch.x - 1 - local_x : local_x);
  }
};

__global__ void extract_tile_kernel(SlidingWindowState window, Tile tile, const float* image,
                                    int channel_count, float* patch) {
  const Count slice_voxel_count = Count{window.patch_size.y} * window.patch_size.x;
  if (get_global_thread_index() >= slice_voxel_count) return;
  const TileVoxel voxel(window, tile, get_global_thread_index());
  for (int c = 0; c < channel_count; ++c) {
    patch[c * window.patch_size.z * slice_voxel_count + voxel.mirrored_offset] =
        voxel.is_inside ? image[(Count{c} * window.image_size.z + voxel.z) * window.sums.slice_voxel_count +
                                voxel.slice_offset]
                        : 0;
  }
}

template <class T>
__global__ void accumulate_tile_kernel(SlidingWindowState window, Tile tile, TensorDescriptor descriptor,
                                       const T* outputs, const float* bias, const float* tile_weights,
                                       int first_channel, bool should_add_weights) {
  if (get_global_thread_index() >=
      Count{window.patch_size.y} * window.patch_size.x * descriptor.channel_count)
    return;
  const unsigned element_index = get_global_thread_index(), c = element_index % descriptor.channel_count;
  const TileVoxel voxel(window, tile, element_index / descriptor.channel_count);
  if (!voxel.is_inside) return;
  const float weight = tile_weights[voxel.tile_offset];
  window.sums.at(voxel.z, voxel.slice_offset)[first_channel + c] +=
      weight * (static_cast<float>(outputs[voxel.mirrored_offset * descriptor.pitch + c]) + bias[c]);
  if (should_add_weights && c == 0) *window.weights.at(voxel.z, voxel.slice_offset) += weight;
}

__global__ void compute_logits_kernel(SlidingWindowState window, int begin,
                                      const float* deferred_head_weights, int fold_count,
                                      int* non_finite_flag) {
  const int class_count = window.logits.channel_count, z = begin + blockIdx.y,
            c = get_global_thread_index() % class_count;
  const Count voxel = get_global_thread_index() / class_count;
  if (voxel >= window.sums.slice_voxel_count) return;
  const float *sums = window.sums.at(z, voxel), weight = *window.weights.at(z, voxel);
  float logit = 0;
  if (deferred_head_weights != nullptr) {
    for (int f = 0; f < window.sums.channel_count; ++f)
      logit += sums[f] * deferred_head_weights[f * class_count + c];
    logit = logit / weight + deferred_head_weights[window.sums.channel_count * class_count + c];
  } else {
    logit = sums[c] / (weight * static_cast<float>(fold_count));
  }
  if (!isfinite(logit)) *non_finite_flag = 1;
  window.logits.at(z, voxel)[c] = logit;
}

__global__ void select_labels_kernel(SlidingWindowState window, int begin) {
  const int z = begin + blockIdx.y;
  const Count voxel = get_global_thread_index(), slice_voxel_count = window.sums.slice_voxel_count;
  if (voxel >= slice_voxel_count) return;
  const float* logits = window.logits.at(z, voxel);
  *window.selections.at(z, voxel) =
      window.label_rule.compute_selection(window.logits.channel_count, [&](int c) { return logits[c]; });
  *window.weights.at(z, voxel) = 0;
  for (int c = 0; c < window.sums.channel_count; ++c) window.sums.at(z, 0)[c * slice_voxel_count + voxel] = 0;
}

// If all eight corners have the same selection, so does every interpolated point, and the logits are not
// read.
__global__ void resample_labels_kernel(SlidingWindowState window, Size size, const LinearSample* axis_samples,
                                       int begin, std::int16_t* mask) {
  const Count slice_voxel_count = Count{size.y} * size.x;
  if (get_global_thread_index() >= slice_voxel_count) return;
  const unsigned slice_offset = get_global_thread_index();
  const LinearSample z = axis_samples[begin + blockIdx.y], y = axis_samples[size.z + slice_offset / size.x],
                     x = axis_samples[size.z + size.y + slice_offset % size.x];
  const auto get_corner_index = [](const LinearSample& sample, int is_high) {
    return is_high != 0 ? sample.high : sample.low;
  };
  const auto get_corner_weight = [](const LinearSample& sample, int is_high) {
    return is_high != 0 ? sample.fraction : 1 - sample.fraction;
  };
  const auto get_corner = [&](const auto& ring, int i) {
    return ring.at(get_corner_index(z, i / 4),
                   Count{get_corner_index(y, i / 2 % 2)} * window.image_size.x + get_corner_index(x, i % 2));
  };
  std::int16_t selection = *get_corner(window.selections, 0);
  bool is_uniform = true;
  for (int i = 1; i < 8; ++i) is_uniform &= *get_corner(window.selections, i) == selection;
  if (!is_uniform) {
    selection = window.label_rule.compute_selection(window.logits.channel_count, [&](int c) {
      float sum = 0;
      for (int i = 0; i < 8; ++i)
        sum += get_corner_weight(z, i / 4) * get_corner_weight(y, i / 2 % 2) * get_corner_weight(x, i % 2) *
               get_corner(window.logits, i)[c];
      return sum;
    });
  }
  mask[(begin + blockIdx.y) * slice_voxel_count + slice_offset] = selection;
}

}  // namespace

void extract_tile(const SlidingWindowState& window, const Tile& tile, const float* image, int channel_count,
                  float* patch) {
  extract_tile_kernel<<<make_slice_grid(Count{window.patch_size.y} * window.patch_size.x,
                                        window.patch_size.z),
                        kThreadsPerBlock, 0, window.stream>>>(window, tile, image, channel_count, patch);
}

void accumulate_tile(const SlidingWindowState& window, const Tile& tile, const TensorDescriptor& descriptor,
                     const void* outputs, const float* bias, const float* tile_weights, int first_channel,
                     bool should_add_weights) {
  const dim3 grid = make_slice_grid(
      Count{window.patch_size.y} * window.patch_size.x * descriptor.channel_count, window.patch_size.z);
  dispatch_element_type(descriptor.precision, [&](auto type) {
    accumulate_tile_kernel<<<grid, kThreadsPerBlock, 0, window.stream>>>(
        window, tile, descriptor, static_cast<const decltype(type)*>(outputs), bias, tile_weights,
        first_channel, should_add_weights);
  });
}

void finalize_slices(const SlidingWindowState& window, int begin, int end, const float* deferred_head_weights,
                     int fold_count, int* non_finite_flag) {
  compute_logits_kernel<<<make_slice_grid(window.sums.slice_voxel_count * window.logits.channel_count,
                                          end - begin),
                          kThreadsPerBlock, 0, window.stream>>>(window, begin, deferred_head_weights,
                                                                fold_count, non_finite_flag);
  select_labels_kernel<<<make_slice_grid(window.sums.slice_voxel_count, end - begin), kThreadsPerBlock, 0,
                         window.stream>>>(window, begin);
}

void export_slices(const SlidingWindowState& window, Size size, const LinearSample* axis_samples, int begin,
                   int end, std::int16_t* mask) {
  resample_labels_kernel<<<make_slice_grid(Count{size.y} * size.x, end - begin), kThreadsPerBlock, 0,
                           window.stream>>>(window, size, axis_samples, begin, mask);
}

}  // namespace nnunet::cuda
