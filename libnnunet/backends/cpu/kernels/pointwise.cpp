// SIMD implementations of backends/cpu/kernels/pointwise.h.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/pointwise.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/pointwise.h"
#include "backends/cpu/kernels/voxel_runs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nnunet::HWY_NAMESPACE {
namespace {

using RunValues = V[kRunLength];

HWY_INLINE void write_run(const RunValues& values, Epilogues epilogues, Index sample, Index channel,
                          Index first_voxel, Index run_length, PartialSums& sums) {
  with_writer(epilogues, sample, channel, false, sums, [&](auto& writer) HWY_ATTR {
    for (Index i = 0; i < run_length; ++i) writer.write((first_voxel + i) * writer.pitch, values[i]);
  });
}

void add_terms_impl(Index batch_size, const Shape& shape, Prologues terms, float negative_slope,
                    Epilogues epilogues) {
  const Index pitch = get_total_pitch(epilogues);
  for_each_run(batch_size, compute_voxel_count(shape), compute_voxel_count(shape), epilogues,
               [&](Index sample, Index first_voxel, Index run_length, PartialSums& sums) HWY_ATTR {
                 for (Index c = 0; c < pitch; c += kLanes) {
                   RunValues values;
                   for (V& value : values) value = broadcast(0);
                   for (const Prologue& term : terms) {
                     with_reader({&term, 1}, sample, c, [&](const auto reader) HWY_ATTR {
                       for (Index i = 0; i < run_length; ++i) {
                         __builtin_prefetch(reader.data + (first_voxel + i + kRunLength) * pitch, 0, 2);
                         values[i] = hn::Add(values[i], reader[(first_voxel + i) * pitch]);
                       }
                     });
                   }
                   for (Index i = 0; i < run_length; ++i)
                     values[i] = hn::Max(values[i], hn::Mul(values[i], broadcast(negative_slope)));
                   write_run(values, epilogues, sample, c, first_voxel, run_length, sums);
                 }
               });
}

void compute_average_pool_impl(Index batch_size, const Shape& input_shape, const Prologue& prologue,
                               const Shape& output_shape, const Epilogue& epilogue) {
  Shape window{}, repeat_counts{};
  for (int axis = 0; axis < 3; ++axis) {
    window[axis] = ceil_div(input_shape[axis], output_shape[axis]);
    repeat_counts[axis] = ceil_div(output_shape[axis], input_shape[axis]);
  }
  const float weight =
      1 / static_cast<float>(compute_voxel_count(window) * compute_voxel_count(repeat_counts));
  for_each_run(batch_size, compute_voxel_count(output_shape), output_shape[2], {&epilogue, 1},
               [&](Index sample, Index first_voxel, Index run_length, PartialSums& sums) HWY_ATTR {
                 const Index row = first_voxel / output_shape[2],
                             z = row / output_shape[1] % output_shape[0] / repeat_counts[0] * window[0];
                 const Index y = row % output_shape[1] / repeat_counts[1] * window[1];
                 std::array<Index, kRunLength> columns{};
                 for (Index i = 0; i < run_length; ++i)
                   columns[i] = (first_voxel % output_shape[2] + i) / repeat_counts[2] * window[2];
                 for (Index c = 0; c < epilogue.get_pitch(); c += kLanes) {
                   RunValues values;
                   for (V& value : values) value = broadcast(0);
                   with_reader({&prologue, 1}, sample, c, [&](const auto reader) HWY_ATTR {
                     for (Index window_row = 0; window_row < window[0] * window[1]; ++window_row) {
                       const Index start =
                           ((sample * input_shape[0] + z + window_row / window[1]) * input_shape[1] + y +
                            window_row % window[1]) *
                           input_shape[2];
                       for (Index i = 0; i < run_length; ++i) {
                         for (Index dx = 0; dx < window[2]; ++dx)
                           values[i] = hn::MulAdd(reader[(start + columns[i] + dx) * reader.pitch],
                                                  broadcast(weight), values[i]);
                       }
                     }
                   });
                   write_run(values, {&epilogue, 1}, sample, c, first_voxel, run_length, sums);
                 }
               });
}

void materialize_inputs_impl(Index batch_size, const Shape& shape, Prologues prologues, bool use_bf16,
                             void* destination) {
  const Index pitch = get_total_pitch(prologues);
  const hn::Rebind<hwy::bfloat16_t, D> bf16_tag;
  for_each_run(batch_size, compute_voxel_count(shape), compute_voxel_count(shape), {},
               [&](Index sample, Index first_voxel, Index run_length, PartialSums&) HWY_ATTR {
                 for (Index c = 0; c < pitch; c += kLanes) {
                   with_reader(prologues, sample, c, [&](const auto reader) HWY_ATTR {
                     for (Index i = first_voxel; i < first_voxel + run_length; ++i) {
                       const V value = reader[i * reader.pitch];
                       use_bf16 ? hn::StoreU(hn::DemoteTo(bf16_tag, value), bf16_tag,
                                             static_cast<hwy::bfloat16_t*>(destination) + i * pitch + c)
                                : store_vector(value, static_cast<float*>(destination) + i * pitch + c);
                     }
                   });
                 }
               });
}

}  // namespace
}  // namespace nnunet::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nnunet {

HWY_EXPORT(add_terms_impl);
HWY_EXPORT(compute_average_pool_impl);
HWY_EXPORT(materialize_inputs_impl);

void add_terms(Index batch_size, const Shape& shape, Prologues terms, float negative_slope,
               Epilogues epilogues) {
  HWY_DYNAMIC_DISPATCH(add_terms_impl)(batch_size, shape, terms, negative_slope, epilogues);
}

void compute_average_pool(Index batch_size, const Shape& input_shape, const Prologue& prologue,
                          const Shape& output_shape, const Epilogue& epilogue) {
  HWY_DYNAMIC_DISPATCH(compute_average_pool_impl)(batch_size, input_shape, prologue, output_shape, epilogue);
}

void materialize_inputs(Index batch_size, const Shape& shape, Prologues prologues, bool use_bf16,
                        void* destination) {
  HWY_DYNAMIC_DISPATCH(materialize_inputs_impl)(batch_size, shape, prologues, use_bf16, destination);
}

}  // namespace nnunet
#endif
