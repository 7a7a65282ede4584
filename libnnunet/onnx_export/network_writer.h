// Translates a graph's operations to ONNX nodes.
#pragma once

#include <onnx/onnx_pb.h>

#include <functional>

#include "graph/graph.h"

namespace nnunet {

inline constexpr int kOpset = 17, kIrVersion = 8;  // supported by runtimes released since 2022

// Adds the nodes from the tensor "image" to "logits", the mean over the folds.
void write_ensemble(onnx::GraphProto& graph, const Graph& network, std::size_t fold_count,
                    const std::function<Buffer<float>(std::size_t)>& load_weights);

}  // namespace nnunet
