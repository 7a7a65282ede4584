// The steps of a fused graph's forward and backward passes. The backward pass and its gradient buckets are
// derived here, and a back end only supplies the kernels of each step.
#pragma once

#include "graph/fusion.h"

namespace nnunet {

// One consumer's contribution to the gradient of a layer's output.
struct GradientEdge {
  int layer = kNoIndex;
  bool is_needed = false;          // false if neither `layer` nor any ancestor has a trained parameter
  bool should_accumulate = false;  // false for the first contribution, which overwrites the gradient
  bool is_last = false;            // true if this contribution completes a needed gradient
};

struct Step {
  enum class Kind : std::uint8_t {
    forward,
    loss,              // reads the outputs and, in training, replaces them by their gradients
    output_gradient,   // through the activation and the norm; yields the gradients of the norm and the bias
    weight_gradient,   // of the layer's convolution
    input_gradient,    // along `edges`
    reduce_gradients,  // the gradients of `parameters` are final, and can be summed over the ranks
  };

  Kind kind = Kind::forward;
  int layer = kNoIndex;
  std::vector<GradientEdge> edges;  // one for each input of `layer`
  Range parameters;                 // indices into FusedGraph::parameters
};

std::string_view get_step_name(Step::Kind kind);

struct Schedule {
  std::vector<Step> steps;
  Index loss_step = 0;  // the forward pass precedes it, and the backward pass follows it
};

// `is_trained` has one entry for each parameter, or is empty for inference. Gradients are reduced in buckets
// of at least `bucket_size` values, from the last parameter to the first.
Schedule make_schedule(const FusedGraph& graph, const std::vector<bool>& is_trained, Index bucket_size);

}  // namespace nnunet
