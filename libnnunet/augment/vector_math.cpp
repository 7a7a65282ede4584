#include "augment/intensity.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "augment/vector_math.cpp"
#include <hwy/foreach_target.h>

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace nnunet::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
const hn::ScalableTag<float> kFloatTag;
const hn::ScalableTag<std::uint32_t> kUint32Tag;

// Returns uniform values in (0, 1]. They are a hash of the voxel index, so the noise does not depend on the
// vector width.
HWY_INLINE auto hash_to_uniform(std::size_t position, std::uint32_t key) {
  auto bits = hn::MulAdd(hn::Iota(kUint32Tag, static_cast<std::uint32_t>(position)),
                         hn::Set(kUint32Tag, kNoiseIncrement), hn::Set(kUint32Tag, key));
  bits = hn::Mul(hn::Xor(bits, hn::ShiftRight<16>(bits)), hn::Set(kUint32Tag, kNoiseFirstMultiplier));
  bits = hn::Mul(hn::Xor(bits, hn::ShiftRight<15>(bits)), hn::Set(kUint32Tag, kNoiseSecondMultiplier));
  return hn::MulAdd(hn::ConvertTo(kFloatTag, hn::ShiftRight<8>(bits)), hn::Set(kFloatTag, 0x1p-24F),
                    hn::Set(kFloatTag, 0x1p-24F));
}

void add_noise_simd(std::span<float> values, float standard_deviation, std::uint64_t seed) {
  for (std::size_t i = 0; i < values.size(); i += hn::Lanes(kFloatTag)) {
    const auto radius =
        hn::Sqrt(hn::Mul(hn::Set(kFloatTag, -2 * standard_deviation * standard_deviation),
                         hn::Log(kFloatTag, hash_to_uniform(i, static_cast<std::uint32_t>(seed)))));
    const auto angle = hn::Mul(hn::Set(kFloatTag, std::numbers::pi_v<float>),
                               hash_to_uniform(i, static_cast<std::uint32_t>(seed >> 32)));
    const std::size_t remaining_count = values.size() - i;
    hn::StoreN(
        hn::MulAdd(radius, hn::Cos(kFloatTag, angle), hn::LoadN(kFloatTag, &values[i], remaining_count)),
        kFloatTag, &values[i], remaining_count);
  }
}

void apply_power_simd(std::span<float> values, float scale, float shift, float exponent) {
  for (std::size_t i = 0; i < values.size(); i += hn::Lanes(kFloatTag)) {
    const std::size_t remaining_count = values.size() - i;
    const auto base = hn::MulAdd(hn::LoadN(kFloatTag, &values[i], remaining_count), hn::Set(kFloatTag, scale),
                                 hn::Set(kFloatTag, shift));
    const auto min_base = hn::Set(kFloatTag, kMinDivisor);
    const auto result = hn::Exp(
        kFloatTag, hn::Mul(hn::Set(kFloatTag, exponent), hn::Log(kFloatTag, hn::Max(base, min_base))));
    hn::StoreN(hn::IfThenElseZero(hn::Gt(base, min_base), result), kFloatTag, &values[i], remaining_count);
  }
}

}  // namespace
}  // namespace nnunet::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nnunet {

HWY_EXPORT(add_noise_simd);
HWY_EXPORT(apply_power_simd);

void add_noise(std::span<float> values, float standard_deviation, std::uint64_t seed) {
  HWY_DYNAMIC_DISPATCH(add_noise_simd)(values, standard_deviation, seed);
}

void apply_power_transform(std::span<float> values, const ClampedLinearMap& base_map, float exponent) {
  HWY_DYNAMIC_DISPATCH(apply_power_simd)(values, base_map.scale, base_map.shift, exponent);
}

}  // namespace nnunet
#endif
