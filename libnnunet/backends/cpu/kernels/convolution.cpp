#include "backends/cpu/kernels/convolution.h"

#include <algorithm>

#include "backends/cpu/kernels/methods.h"
#include "platform/plugin.h"
#include "runtime/parallel.h"

namespace nnunet {
namespace {

MethodTable get_method_table(Method method) {
  if (method == Method::winograd)
    return {pack_winograd_weights, run_winograd_convolution, compute_winograd_weight_gradient};
  if (method == Method::direct)
    return {pack_direct_weights, run_direct_convolution, compute_direct_weight_gradient};
  return get_plugin<MethodTable>("onednn");
}

}  // namespace

bool is_method_supported(Method method, const Convolution& convolution) {
  if (method == Method::direct) return true;
  // If the kernel depth exceeds the output depth, oneDNN 3.13 leaves parts of the bfloat16 gradient
  // unwritten.
  if (method == Method::onednn_bf16 && convolution.get_output_shape()[0] < convolution.kernel[0])
    return false;
  if (method != Method::winograd) return !convolution.is_input_planar;
  const Shape& kernel = convolution.kernel;
  return !convolution.is_input_planar && convolution.stride == Shape{1, 1, 1} && kernel[0] <= 3 &&
         kernel[1] == 3 && kernel[2] == 3;
}

Method choose_method(const Convolution& convolution, bool use_bf16) {
  if (use_bf16 && is_method_supported(Method::onednn_bf16, convolution)) return Method::onednn_bf16;
  if (!is_method_supported(Method::winograd, convolution)) return Method::direct;
  // Winograd needs 36 multiplications per 4x4 tile instead of 9 per voxel, but loads four times as many
  // weights. With few tiles, loading the weights dominates.
  const auto [depth, height, width] = convolution.input_shape;
  const Index tiles_per_plane = ceil_div(height, 4) * ceil_div(width, 4),
              plane_count = convolution.batch_size * depth;
  const Index row_count =
      convolution.kernel[0] == 1 ? plane_count * tiles_per_plane : convolution.batch_size * tiles_per_plane;
  constexpr Index kWeightLoadCost = 16;
  return row_count >= 4 &&
                 5 * (plane_count * tiles_per_plane + kWeightLoadCost) < plane_count * height * width
             ? Method::winograd
             : Method::direct;
}

void pack_weights(const Convolution& convolution, Direction direction, const float* weights,
                  PackedWeights& packed_weights) {
  get_method_table(convolution.method).pack(convolution, direction, weights, packed_weights);
}

void run_convolution(const Convolution& convolution, Direction direction, Prologues prologues,
                     const PackedWeights& weights, Epilogues epilogues, Scratch& scratch) {
  get_method_table(convolution.method).run(convolution, direction, prologues, weights, epilogues, scratch);
}

void compute_weight_gradient(const Convolution& convolution, Prologues inputs,
                             const Prologue& output_gradient, float* gradient, Scratch& scratch) {
  get_method_table(convolution.method)
      .compute_gradient(convolution, inputs, output_gradient, gradient, scratch);
}

void for_each_gradient_block(const Convolution& convolution, Index step_count, Index input_block_size,
                             Index output_block_size, float* gradient, Scratch& scratch,
                             const std::function<void(const GradientWorkItem&)>& compute_block) {
  const Index input_pitch = std::ssize(convolution.compute_input_offsets()),
              output_pitch = compute_pitch(convolution.output_channel_count);
  const Index column_count = ceil_div(output_pitch, output_block_size),
              block_count = ceil_div(input_pitch, input_block_size) * column_count;
  const Index thread_count = get_thread_count(), weight_count = convolution.get_weight_count();
  // More splits also mean shorter fp32 sums, and so smaller rounding errors.
  const Index target_item_count =
      thread_count * std::clamp<Index>(step_count * block_count / thread_count / 64, 1, 16);
  const Index split_count =
      std::min(step_count, block_count >= 8 * thread_count ? 1 : ceil_div(target_item_count, block_count));
  float* partials = scratch.get_shared_buffer((split_count - 1) * weight_count);
  parallel_for(split_count * block_count, [&](Index item) {
    const Index split = item / block_count, row = item % block_count / column_count * input_block_size,
                column = item % column_count * output_block_size;
    compute_block({Range::get_partition(step_count, split_count, split),
                   {row, std::min(input_pitch, row + input_block_size)},
                   {column, std::min(output_pitch, column + output_block_size)},
                   split == 0 ? gradient : partials + (split - 1) * weight_count});
  });
  parallel_for_chunks(split_count > 1 ? weight_count : 0, 4096, [&](Index begin, Index end) {
    for (Index split = 1; split < split_count; ++split) {
      std::transform(gradient + begin, gradient + end, partials + (split - 1) * weight_count + begin,
                     gradient + begin, std::plus());
    }
  });
}

}  // namespace nnunet
