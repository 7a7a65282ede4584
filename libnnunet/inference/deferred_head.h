// Splits the final 1x1x1 convolution off a network, so that it can be applied after the tiles are
// accumulated.
#pragma once

#include "graph/graph.h"

namespace nnunet {

// Returns the input channel count of the first output's convolution, or 0 if that output is not a 1x1x1
// convolution.
Index get_head_feature_count(const Graph& network);

// Returns `network` with only its first output, whose convolution is replaced by one that outputs the
// features.
Graph make_feature_network(const Graph& network);

// Adds the head in `weights`, scaled by 1 / `fold_count`, to `deferred_head_weights` (see TileModel). Returns
// the weights of `make_feature_network(network)`, with the identity as its head.
Buffer<float> split_off_head(const Graph& network, Index fold, Index fold_count,
                             std::span<const float> weights, std::vector<float>& deferred_head_weights);

}  // namespace nnunet
