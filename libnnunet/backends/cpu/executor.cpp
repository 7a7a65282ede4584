#include "backends/cpu/executor.h"

#include <numeric>
#include <ranges>

#include "backends/cpu/kernels/pointwise.h"
#include "runtime/parallel.h"

namespace nnunet {
namespace {

constexpr auto kOutput = CpuProgram::kOutput, kGradient = CpuProgram::kGradient;

Direction get_backward_direction(const Layer& layer) {
  return get_forward_direction(layer) == Direction::forward ? Direction::backward_data : Direction::forward;
}

// `gradient` is (sample, channel, voxel).
void sum_planar_channels(const float* gradient, Index sample_count, const Layer& layer, float* sums) {
  const Index voxel_count = compute_voxel_count(layer.shape);
  for (Index c = 0; c < layer.channel_count; ++c) {
    double sum = 0;
    for (Index n = 0; n < sample_count; ++n) {
      const float* values = gradient + (n * layer.channel_count + c) * voxel_count;
      sum += std::reduce(values, values + voxel_count, 0.0);
    }
    sums[c] = static_cast<float>(sum);
  }
}

}  // namespace

CpuExecutor::CpuExecutor(const CpuProgram& program, const BatchShard& shard)
    : program_(program), shard_(shard) {
  for (const Layer& layer : graph_.layers)
    norm_states_.push_back(layer.has_convolution() ? NormState(program.options.batch_size, layer)
                                                   : NormState());
}

void CpuExecutor::reserve_memory() {
  if (!arena_.empty()) return;
  arena_.resize(program_.memory.get_arena_bytes());
  constexpr Index kPageBytes = 4096;
  parallel_for_chunks(std::ssize(arena_), 512 * kPageBytes, [&](Index begin, Index end) {
    for (Index i = begin; i < end; i += kPageBytes) arena_[i] = 0;
  });
}

void CpuExecutor::run_timed(int layer_index, std::string_view name,
                            const std::function<void()>& function) const {
  const Stopwatch stopwatch;
  function();
  if (on_timing) on_timing(layer_index, name, stopwatch.get_elapsed_seconds());
}

float* CpuExecutor::get_data(int layer_index, CpuProgram::Role role) {
  return reinterpret_cast<float*>(arena_.data() +
                                  program_.memory.get_offset_bytes({layer_index, role}, step_index_));
}

float* CpuExecutor::get_logits(std::size_t output_index) {
  return get_data(graph_.outputs[output_index], kOutput);
}

Prologue CpuExecutor::make_output_prologue(int layer_index) {
  const Layer& layer = graph_.layers[layer_index];
  if (layer.pattern == Pattern::input) return {images_, layer.channel_count, true};
  const float* data = get_data(layer_index, kOutput);
  return layer.has_norm() ? norm_states_[layer_index].make_prologue(data, layer.negative_slope)
                          : Prologue{data, layer.channel_count};
}

std::vector<Prologue> CpuExecutor::make_input_prologues(int layer_index) {
  std::vector<Prologue> prologues;
  for (const int input : graph_.layers[layer_index].inputs) prologues.push_back(make_output_prologue(input));
  return prologues;
}

VoxelwiseOperation CpuExecutor::make_voxelwise_operation(int layer_index, const LayerWeights& weights) const {
  const Layer& layer = graph_.layers[layer_index];
  return {.type = layer.op_type,
          .batch_size = sample_count_,
          .shape = layer.shape,
          .head_count = layer.head_count,
          .epsilon = static_cast<float>(layer.epsilon),
          .weight = layer.weight != kNoIndex ? weights.weight.data() : nullptr,
          .bias = weights.bias.data(),
          .sample_factors = sampler_ && layer.drop_rate > 0
                                ? sampler_->sample_factors(layer.drop_path_node, layer.drop_rate)
                                : std::vector<float>(sample_count_, 1)};
}

AttentionTensors CpuExecutor::get_attention_tensors(int layer_index) {
  const std::vector<int>& inputs = graph_.layers[layer_index].inputs;
  return {get_data(inputs[0], kOutput), get_data(inputs[1], kOutput), get_data(inputs[2], kOutput),
          get_data(layer_index, kOutput),
          program_.is_training() ? get_data(layer_index, CpuProgram::kSoftmaxNormalizers) : nullptr};
}

void CpuExecutor::run_forward(int layer_index, const LayerWeights& weights) {
  const Layer& layer = graph_.layers[layer_index];
  const std::vector<Prologue> inputs = make_input_prologues(layer_index);
  Epilogue epilogue{get_data(layer_index, kOutput), layer.channel_count, layer.pattern == Pattern::head};
  if (layer.pattern == Pattern::sum)
    return add_terms(sample_count_, layer.shape, inputs, layer.negative_slope, {&epilogue, 1});
  if (layer.pattern == Pattern::average_pool)
    return compute_average_pool(sample_count_, graph_.layers[layer.inputs[0]].shape, inputs[0], layer.shape,
                                epilogue);
  if (layer.pattern == Pattern::voxelwise)
    return run_voxelwise(make_voxelwise_operation(layer_index, weights), inputs, epilogue, scratch_);
  if (layer.pattern == Pattern::attention)
    return run_attention(program_.get_attention(layer_index, sample_count_),
                         get_attention_tensors(layer_index), scratch_);

  NormState& norm = norm_states_[layer_index];
  const bool uses_input_statistics = layer.has_norm() && (sampler_ || !layer.has_batch_norm());
  if (uses_input_statistics) epilogue.sums = norm.get_sums();
  if (!layer.has_norm()) epilogue.bias = weights.bias.data();
  Convolution convolution = program_.convolutions[layer_index];
  convolution.batch_size = sample_count_;
  run_convolution(convolution, get_forward_direction(layer), inputs, weights.packed_filter, {&epilogue, 1},
                  scratch_);
  if (!layer.has_norm()) return;
  if (uses_input_statistics) {
    norm.compute_statistics(sample_count_, shard_);
  } else {
    norm.load_running_statistics(weights.running_mean.data(), weights.running_variance.data(),
                                 weights.bias.data());
  }
  norm.compute_coefficients(weights.norm_weight.data(), weights.norm_bias.data());
}

void CpuExecutor::run_forward_steps(const float* images, Index sample_count,
                                    const std::function<const LayerWeights&(int layer_index)>& get_weights) {
  reserve_memory();
  images_ = images;
  sample_count_ = sample_count;
  for (step_index_ = 0; step_index_ < program_.schedule.loss_step; ++step_index_) {
    const Step& step = program_.schedule.steps[step_index_];
    if (graph_.layers[step.layer].pattern == Pattern::input) continue;
    const LayerWeights& weights = get_weights(step.layer);
    run_timed(step.layer, get_step_name(step.kind), [&] { run_forward(step.layer, weights); });
  }
}

void CpuExecutor::forward(const float* images, Index sample_count,
                          std::span<const LayerWeights> packed_weights) {
  sampler_.reset();
  run_forward_steps(images, sample_count,
                    [&](int layer_index) -> const LayerWeights& { return packed_weights[layer_index]; });
}

void CpuExecutor::forward(const float* images, const float* weights,
                          const std::optional<DropPathSampler>& sampler) {
  sampler_ = sampler;
  run_forward_steps(images, program_.options.batch_size, [&](int layer_index) -> const LayerWeights& {
    run_timed(layer_index, "pack",
              [&] { program_.pack_layer_weights(layer_index, weights, forward_weights_); });
    return forward_weights_;
  });
}

// Reads as the gradient of the layer's main operation.
Prologue CpuExecutor::make_gradient_prologue(int layer_index) {
  const Layer& layer = graph_.layers[layer_index];
  if (layer.pattern == Pattern::head) return {get_data(layer_index, kOutput), layer.channel_count, true};
  const float* gradient = get_data(layer_index, kGradient);
  return layer.has_norm()
             ? norm_states_[layer_index].make_gradient_prologue(gradient, get_data(layer_index, kOutput))
             : Prologue{gradient, layer.channel_count};
}

// The edge that completes a gradient also applies the activation's derivative, and computes the sums for the
// gradients of the norm and the bias.
Epilogue CpuExecutor::make_gradient_epilogue(const GradientEdge& edge) {
  const Layer& layer = graph_.layers[edge.layer];
  Epilogue epilogue{.data = get_data(edge.layer, kGradient),
                    .channel_count = layer.channel_count,
                    .should_accumulate = edge.should_accumulate};
  if (!edge.is_last) return epilogue;
  if (layer.has_convolution()) epilogue.sums = norm_states_[edge.layer].get_sums();
  if (has_pre_activation(layer)) {
    epilogue.pre_activation = make_output_prologue(edge.layer);
    epilogue.pre_activation.negative_slope = layer.negative_slope;
  }
  return epilogue;
}

// A bias before a norm has a gradient of 0, so it is not written.
void CpuExecutor::run_output_gradient(int layer_index, const float* weights, float* gradient) {
  const Layer& layer = graph_.layers[layer_index];
  const auto find_gradient = [&](int parameter) {
    return parameter != kNoIndex && program_.options.is_trained[parameter]
               ? gradient + graph_.parameters[parameter].offset
               : nullptr;
  };
  if (layer.pattern == Pattern::voxelwise) {
    program_.pack_layer_weights(layer_index, weights, forward_weights_);  // also for the input gradient
    return run_voxelwise_parameter_gradient(layer_index, find_gradient(layer.weight),
                                            find_gradient(layer.bias));
  }
  NormState& norm = norm_states_[layer_index];
  if (layer.has_norm())
    return norm.backward(sample_count_, shard_, weights + graph_.parameters[layer.norm_weight].offset,
                         find_gradient(layer.norm_weight), find_gradient(layer.norm_bias));
  float* bias_gradient = find_gradient(layer.bias);
  if (bias_gradient == nullptr) return;
  if (layer.pattern == Pattern::head) {
    sum_planar_channels(get_data(layer_index, kOutput), sample_count_, layer, bias_gradient);
  } else {
    norm.compute_bias_gradient(sample_count_, bias_gradient);
  }
}

// Either gradient may be null.
void CpuExecutor::run_voxelwise_parameter_gradient(int layer_index, float* weight_gradient,
                                                   float* bias_gradient) {
  if (weight_gradient == nullptr && bias_gradient == nullptr) return;
  const Layer& layer = graph_.layers[layer_index];
  const auto weight_count = weight_gradient != nullptr ? graph_.parameters[layer.weight].size : 0;
  compute_voxelwise_parameter_gradient(
      make_voxelwise_operation(layer_index, forward_weights_), make_output_prologue(layer.inputs[0]),
      make_gradient_prologue(layer_index), {weight_gradient, static_cast<std::size_t>(weight_count)},
      bias_gradient, scratch_);
}

// The edges are those of the query, the key and the value.
void CpuExecutor::run_attention_gradient(const Step& step) {
  const std::array gradients = compute_attention_gradients(program_.get_attention(step.layer, sample_count_),
                                                           get_attention_tensors(step.layer),
                                                           get_data(step.layer, kGradient), scratch_);
  for (const auto& [edge, gradient] : std::views::zip(step.edges, gradients)) {
    if (!edge.is_needed) continue;
    const Epilogue epilogue = make_gradient_epilogue(edge);
    add_terms(sample_count_, graph_.layers[edge.layer].shape,
              std::array{Prologue{gradient, epilogue.channel_count}}, 1, {&epilogue, 1});
  }
}

void CpuExecutor::run_weight_gradient(int layer_index, float* gradient) {
  const Layer& layer = graph_.layers[layer_index];
  const Prologue output_gradient = make_gradient_prologue(layer_index);
  const std::vector<Prologue> inputs = make_input_prologues(layer_index);
  const Convolution& convolution = program_.convolutions[layer_index];
  float* destination = gradient + graph_.parameters[layer.weight].offset;
  if (get_forward_direction(layer) == Direction::forward) {
    compute_weight_gradient(convolution, inputs, output_gradient, destination, scratch_);
  } else {
    compute_weight_gradient(convolution, {&output_gradient, 1}, inputs[0], destination, scratch_);
  }
}

// A convolution uses `backward_filter_`, and a voxelwise layer `forward_weights_`.
void CpuExecutor::run_input_gradient(const Step& step) {
  const Layer& layer = graph_.layers[step.layer];
  if (layer.pattern == Pattern::attention) return run_attention_gradient(step);
  const Prologue output_gradient = make_gradient_prologue(step.layer);
  if (layer.pattern == Pattern::voxelwise) {
    const std::vector<Prologue> inputs = make_input_prologues(step.layer);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (!step.edges[i].is_needed) continue;
      compute_voxelwise_input_gradient(make_voxelwise_operation(step.layer, forward_weights_),
                                       inputs[inputs.size() - 1 - i], output_gradient,
                                       make_gradient_epilogue(step.edges[i]), scratch_);
    }
    return;
  }
  std::vector<Epilogue> epilogues;
  for (const GradientEdge& edge : step.edges) {
    if (edge.is_needed || layer.has_convolution()) epilogues.push_back(make_gradient_epilogue(edge));
  }
  if (layer.has_convolution())
    return run_convolution(program_.convolutions[step.layer], get_backward_direction(layer),
                           {&output_gradient, 1}, backward_filter_, epilogues, scratch_);
  if (layer.pattern == Pattern::average_pool)
    return compute_average_pool(sample_count_, layer.shape, output_gradient,
                                graph_.layers[layer.inputs[0]].shape, epilogues[0]);
  for (const Epilogue& epilogue : epilogues)
    add_terms(sample_count_, layer.shape, {&output_gradient, 1}, 1, {&epilogue, 1});
}

// The all-reduce of each gradient bucket overlaps with the later steps.
void CpuExecutor::backward(const float* weights, std::span<float> gradient) {
  const Communicator& communicator = *shard_.communicator;
  for (step_index_ = program_.schedule.loss_step + 1; step_index_ < std::ssize(program_.schedule.steps);
       ++step_index_) {
    const Step& step = program_.schedule.steps[step_index_];
    if (step.kind == Step::Kind::reduce_gradients) {
      const Parameter &first = graph_.parameters[step.parameters.begin],
                      &last = graph_.parameters[step.parameters.end - 1];
      communicator.start_all_reduce(gradient.first(last.offset + last.size).subspan(first.offset));
      continue;
    }
    const Layer& layer = graph_.layers[step.layer];
    if (step.kind == Step::Kind::input_gradient && layer.has_convolution()) {
      run_timed(step.layer, "pack", [&] {
        pack_weights(program_.convolutions[step.layer], get_backward_direction(layer),
                     weights + graph_.parameters[layer.weight].offset, backward_filter_);
      });
    }
    run_timed(step.layer, get_step_name(step.kind), [&] {
      if (step.kind == Step::Kind::output_gradient) run_output_gradient(step.layer, weights, gradient.data());
      if (step.kind == Step::Kind::weight_gradient) run_weight_gradient(step.layer, gradient.data());
      if (step.kind == Step::Kind::input_gradient) run_input_gradient(step);
    });
    communicator.start_all_reduce({});  // lets the pending reductions progress
  }
  communicator.wait_all_reduces();
}

void CpuExecutor::update_running_statistics(float* weights) const {
  const auto get_parameter_data = [&](int parameter) {
    return parameter == kNoIndex ? nullptr : weights + graph_.parameters[parameter].offset;
  };
  for (std::size_t i = 0; i < graph_.layers.size(); ++i) {
    const Layer& layer = graph_.layers[i];
    if (layer.has_batch_norm())
      norm_states_[i].update_running_statistics(
          sample_count_ + shard_.remote_sample_count, get_parameter_data(layer.running_mean),
          get_parameter_data(layer.running_variance), get_parameter_data(layer.bias));
  }
}

}  // namespace nnunet
