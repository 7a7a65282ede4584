// Builds graphs for tests, without registering an architecture.
#pragma once

#include <nnunet/graph_builder.h>

#include "graph/graph.h"

namespace nnunet {

inline Graph build_test_graph(Index input_channel_count, const Shape& patch_size,
                              const std::function<void(GraphBuilder&, const Value& input)>& build) {
  Graph graph{.nodes = {{.name = "input", .channel_count = input_channel_count, .shape = patch_size}}};
  GraphBuilder builder(graph);
  build(builder, builder.get_input());
  return graph;
}

}  // namespace nnunet
