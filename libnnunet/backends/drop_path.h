// The random decisions of drop path. They are the same on every back end and for any number of ranks.
#pragma once

#include "base/random.h"

namespace nnunet {

// The random source of one training step on one rank.
struct DropPathSampler {
  std::uint64_t seed = 0;
  Index step = 0, first_sample = 0, sample_count = 0;

  // Returns each sample's factor: 0, or 1 / (1 - `drop_rate`).
  std::vector<float> sample_factors(int node_index, double drop_rate) const {
    std::vector<float> factors;
    for (Index sample = first_sample; sample < first_sample + sample_count; ++sample) {
      Random random{seed, static_cast<std::uint64_t>(step), static_cast<std::uint64_t>(sample),
                    static_cast<std::uint64_t>(node_index)};
      factors.push_back(random.bernoulli(drop_rate) ? 0 : static_cast<float>(1 / (1 - drop_rate)));
    }
    return factors;
  }
};

}  // namespace nnunet
