#include "graph/schedule.h"

#include <algorithm>
#include <utility>

namespace nnunet {
namespace {

using Kind = Step::Kind;

// A layer needs the gradient of its output if it, or any layer that it depends on, has a trained parameter.
std::vector<bool> find_layers_needing_gradient(const FusedGraph& graph, const std::vector<bool>& is_trained) {
  std::vector<bool> needs_gradient;
  for (const Layer& layer : graph.layers) {
    needs_gradient.push_back(
        std::ranges::any_of(layer.list_parameters(), [&](int i) { return is_trained[i]; }) ||
        std::ranges::any_of(layer.inputs, [&](int i) -> bool { return needs_gradient[i]; }));
  }
  return needs_gradient;
}

// Emits the parameters whose gradients are final as contiguous ranges, last parameter first.
class GradientBuckets {
 public:
  GradientBuckets(const FusedGraph& graph, const std::vector<bool>& needs_gradient)
      : parameters_(graph.parameters), is_pending_(parameters_.size()), end_(std::ssize(parameters_)) {
    for (std::size_t i = 0; i < graph.layers.size(); ++i) {
      for (const int parameter : graph.layers[i].list_parameters())
        is_pending_[parameter] = needs_gradient[i];
    }
  }

  void mark_final(const Layer& layer) {
    for (const int parameter : layer.list_parameters()) is_pending_[parameter] = false;
  }

  void append_bucket(Index min_size, std::vector<Step>& steps) {
    Index begin = end_, size = 0;
    for (; begin > 0 && !is_pending_[begin - 1]; --begin) size += parameters_[begin - 1].size;
    if (size < min_size) return;
    steps.push_back({.kind = Kind::reduce_gradients, .parameters = {begin, end_}});
    end_ = begin;
  }

 private:
  const std::vector<Parameter>& parameters_;
  std::vector<bool> is_pending_;
  Index end_;
};

void append_backward_steps(const FusedGraph& graph, const std::vector<bool>& is_trained, Index bucket_size,
                           std::vector<Step>& steps) {
  const std::vector<bool> needs_gradient = find_layers_needing_gradient(graph, is_trained);
  GradientBuckets buckets(graph, needs_gradient);
  std::vector<std::size_t> contribution_counts(graph.layers.size());
  for (auto i = static_cast<int>(graph.layers.size()) - 1; i > 0; --i) {
    if (!needs_gradient[i]) continue;
    const Layer& layer = graph.layers[i];
    steps.push_back({.kind = Kind::output_gradient, .layer = i});
    if (layer.has_convolution() && is_trained[layer.weight])
      steps.push_back({.kind = Kind::weight_gradient, .layer = i});

    std::vector<GradientEdge> edges;
    for (const int input : layer.inputs) {
      GradientEdge& edge =
          edges.emplace_back(GradientEdge{.layer = input, .is_needed = needs_gradient[input]});
      if (!edge.is_needed) continue;
      edge.should_accumulate = contribution_counts[input] > 0;
      edge.is_last = ++contribution_counts[input] == graph.layers[input].consumers.size();
    }
    if (std::ranges::any_of(edges, &GradientEdge::is_needed))
      steps.push_back({.kind = Kind::input_gradient, .layer = i, .edges = std::move(edges)});

    buckets.mark_final(layer);
    buckets.append_bucket(bucket_size, steps);
  }
  buckets.append_bucket(1, steps);
}

}  // namespace

std::string_view get_step_name(Step::Kind kind) {
  static constexpr auto kNames = std::to_array<std::string_view>(
      {"forward", "loss", "output gradient", "weight gradient", "data gradient", "all-reduce"});
  return kNames[std::to_underlying(kind)];
}

Schedule make_schedule(const FusedGraph& graph, const std::vector<bool>& is_trained, Index bucket_size) {
  Schedule schedule{.loss_step = std::ssize(graph.layers)};
  for (int i = 0; i < std::ssize(graph.layers); ++i)
    schedule.steps.push_back({.kind = Kind::forward, .layer = i});
  schedule.steps.push_back({.kind = Kind::loss});
  if (!is_trained.empty()) append_backward_steps(graph, is_trained, bucket_size, schedule.steps);
  return schedule;
}

}  // namespace nnunet
