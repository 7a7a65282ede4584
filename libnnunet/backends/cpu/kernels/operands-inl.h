// SIMD loads through a Prologue and stores through an Epilogue. Like every -inl.h, Highway includes this once
// per instruction set.
#if defined(NNUNET_OPERANDS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NNUNET_OPERANDS_INL_H
#undef NNUNET_OPERANDS_INL_H
#else
#define NNUNET_OPERANDS_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include "backends/cpu/kernels/scheduling.h"

#define NNUNET_UNROLL _Pragma("GCC unroll 36")

HWY_BEFORE_NAMESPACE();
namespace nnunet::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using D = hn::CappedTag<float, kCacheLineFloats>;
using V = hn::Vec<D>;
inline constexpr Index kLanes = hn::MaxLanes(D());

HWY_INLINE V broadcast(float value) { return hn::Set(D(), value); }
HWY_INLINE V load_vector(const float* source) { return hn::LoadU(D(), source); }
HWY_INLINE void store_vector(V value, float* destination) { hn::StoreU(value, D(), destination); }

enum class ReadMode : std::uint8_t { identity, norm_activation, linear_combination };

// Loads one vector of channels of one sample. The index of operator[] is voxel * pitch.
template <ReadMode kMode>
struct PrologueReader {
  const float *data, *second_data;
  Index pitch;
  V scale = broadcast(1), shift = broadcast(0), factor = broadcast(1);

  HWY_INLINE PrologueReader(const Prologue& prologue, Index sample, Index channel)
      : data(prologue.data + channel),
        second_data(kMode == ReadMode::linear_combination ? prologue.second_data + channel : nullptr),
        pitch(prologue.get_pitch()) {
    if constexpr (kMode == ReadMode::identity) return;
    const Index offset = sample * pitch + channel;
    scale = load_vector(prologue.scale + offset);
    shift = load_vector(prologue.shift + offset);
    factor = kMode == ReadMode::linear_combination ? load_vector(prologue.second_scale + offset)
                                                   : broadcast(prologue.negative_slope);
  }

  HWY_INLINE V operator[](Index offset) const {
    if constexpr (kMode == ReadMode::identity) return load_vector(data + offset);
    const V value = hn::MulAdd(load_vector(data + offset), scale, shift);
    if constexpr (kMode == ReadMode::linear_combination)
      return hn::MulAdd(load_vector(second_data + offset), factor, value);
    return hn::Max(value, hn::Mul(value, factor));
  }
};

template <class Callback>
HWY_INLINE void with_reader(Prologues prologues, Index sample, Index channel, Callback callback) {
  const Prologue& prologue = find_part(prologues, channel);
  if (prologue.second_data != nullptr)
    return callback(PrologueReader<ReadMode::linear_combination>(prologue, sample, channel));
  if (prologue.scale != nullptr)
    return callback(PrologueReader<ReadMode::norm_activation>(prologue, sample, channel));
  callback(PrologueReader<ReadMode::identity>(prologue, sample, channel));
}

// Outputs too large for the cache (over 16 MiB) use non-temporal stores, which avoid reading each cache line
// first. This is faster only if one store fills a cache line.
HWY_INLINE bool should_use_streaming_stores(Epilogues epilogues, Index voxel_count) {
  return kLanes == kCacheLineFloats && voxel_count * get_total_pitch(epilogues) > (4 << 20);
}

// Stores one vector of channels of one sample at offset voxel * pitch, and accumulates the Epilogue's sums.
template <bool kHasPreActivation>
struct EpilogueWriter {
  float* data;
  const float* pre_activation = nullptr;
  Index pitch;
  bool should_accumulate, use_streaming_stores;
  V bias, scale = broadcast(1), shift = broadcast(0), negative_slope, value_sum = broadcast(0),
          product_sum = broadcast(0);

  HWY_INLINE EpilogueWriter(const Epilogue& epilogue, Index sample, Index channel, bool allow_streaming)
      : data(epilogue.data + channel),
        pitch(epilogue.get_pitch()),
        should_accumulate(epilogue.should_accumulate),
        use_streaming_stores(allow_streaming && !should_accumulate),
        bias(epilogue.bias != nullptr ? load_vector(epilogue.bias + channel) : broadcast(0)),
        negative_slope(broadcast(epilogue.pre_activation.negative_slope)) {
    if constexpr (!kHasPreActivation) return;
    pre_activation = epilogue.pre_activation.data + channel;
    if (epilogue.pre_activation.scale == nullptr) return;
    scale = load_vector(epilogue.pre_activation.scale + sample * pitch + channel);
    shift = load_vector(epilogue.pre_activation.shift + sample * pitch + channel);
  }

  HWY_INLINE void write(Index offset, V value) {
    value = hn::Add(value, should_accumulate ? hn::Add(load_vector(data + offset), bias) : bias);
    V multiplicand = value;
    if constexpr (kHasPreActivation) {
      multiplicand = load_vector(pre_activation + offset);
      value = hn::IfThenElse(hn::Gt(hn::MulAdd(multiplicand, scale, shift), broadcast(0)), value,
                             hn::Mul(value, negative_slope));
    }
    value_sum = hn::Add(value_sum, value);
    product_sum = hn::MulAdd(value, multiplicand, product_sum);
    use_streaming_stores ? hn::Stream(value, D(), data + offset) : store_vector(value, data + offset);
  }
};

HWY_INLINE void add_to_doubles(V value, double* destination) {
  const hn::Repartition<double, D> double_tag;
  double* upper_half = destination + kLanes / 2;
  hn::StoreU(hn::Add(hn::LoadU(double_tag, destination), hn::PromoteLowerTo(double_tag, value)), double_tag,
             destination);
  hn::StoreU(hn::Add(hn::LoadU(double_tag, upper_half), hn::PromoteUpperTo(double_tag, value)), double_tag,
             upper_half);
}

// `callback` should write at most some tens of values, because the writer accumulates its sums in fp32.
template <class Callback>
HWY_INLINE void with_writer(Epilogues epilogues, Index sample, Index channel, bool allow_streaming,
                            PartialSums& sums, Callback callback) {
  Index part_channel = channel;
  const Epilogue& epilogue = find_part(epilogues, part_channel);
  const auto run_writer = [&](auto writer) HWY_ATTR {
    callback(writer);
    if (epilogue.sums == nullptr) return;
    add_to_doubles(writer.value_sum, sums.at(sample, channel));
    add_to_doubles(writer.product_sum, sums.at(sample, channel) + sums.get_pitch());
  };
  epilogue.pre_activation.data != nullptr
      ? run_writer(EpilogueWriter<true>(epilogue, sample, part_channel, allow_streaming))
      : run_writer(EpilogueWriter<false>(epilogue, sample, part_channel, allow_streaming));
}

}  // namespace nnunet::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
