// What the fast CPU and GPU back ends share: the layers that they can run, and each one's convolution.
#pragma once

#include <functional>

#include "backends/convolution.h"
#include "graph/fusion.h"

namespace nnunet {

// Returns the back end's own reason for rejecting a layer, or an empty string.
using LayerCheck = std::function<std::string(const FusedGraph& graph, const Layer& layer)>;

// Implements Backend::find_unsupported_operation.
std::string find_unsupported_layer(const Graph& graph, const LayerCheck& check_layer = {});

// A transposed convolution is described by the convolution whose data gradient it computes, so input and
// output are swapped. A head is always treated as a transposed convolution. Its NCDHW logits are then the
// descriptor's input, like the NCDHW image of the first layer.
Convolution make_layer_convolution(const FusedGraph& graph, const Layer& layer, Index batch_size);

}  // namespace nnunet
