#include "base/random.h"

#include <bit>
#include <numeric>
#include <random>

namespace nnunet {

std::vector<Index> compute_numpy_permutation(std::uint32_t seed, Index element_count) {
  std::mt19937 generator(seed);
  std::vector<Index> permutation(element_count);
  std::ranges::iota(permutation, 0);
  for (Index i = element_count - 1; i > 0; --i) {
    const auto mask = std::bit_ceil(static_cast<std::uint64_t>(i) + 1) - 1;
    Index j = i + 1;
    while (j > i) j = static_cast<Index>(generator() & mask);
    std::swap(permutation[i], permutation[j]);
  }
  return permutation;
}

}  // namespace nnunet
