// Random streams whose values depend only on their seed, on every platform.
#pragma once

#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <numbers>
#include <vector>

#include "base/index.h"

namespace nnunet {

// SplitMix64, seeded with a tuple such as (seed, step, sample), so that the stream of any step can be
// reproduced independently.
class Random {
 public:
  Random(std::initializer_list<std::uint64_t> seed_values) {
    for (const std::uint64_t seed_value : seed_values) state_ = generate_uint64() ^ seed_value;
  }

  std::uint64_t generate_uint64() {
    std::uint64_t bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  }

  double uniform() { return static_cast<double>(generate_uint64() >> 11) * 0x1p-53; }
  double uniform(double low, double high) { return low + (high - low) * uniform(); }
  Index uniform_int(Index upper_bound) {
    return static_cast<Index>(uniform() * static_cast<double>(upper_bound));
  }
  bool bernoulli(double probability) { return uniform() < probability; }
  double normal() {
    const double radius = std::sqrt(-2 * std::log(1 - uniform()));
    return radius * std::cos(2 * std::numbers::pi * uniform());
  }

 private:
  std::uint64_t state_ = 0;
};

// Equals numpy.random.RandomState(seed).permutation(count). nnU-Net's cross-validation splits depend on it.
std::vector<Index> compute_numpy_permutation(std::uint32_t seed, Index element_count);

}  // namespace nnunet
