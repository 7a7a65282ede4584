// CpuExecutor runs the steps of a CpuProgram on the CPU kernels, in its own arena.
#pragma once

#include "backends/cpu/kernels/voxelwise.h"
#include "backends/cpu/norm.h"
#include "backends/cpu/program.h"
#include "backends/drop_path.h"

namespace nnunet {

class CpuExecutor {
 public:
  // Called with the duration of each step, and separately with that of "pack", the packing of a layer's
  // weights.
  std::function<void(int layer_index, std::string_view name, double seconds)> on_timing;

  // `program` must outlive the executor.
  explicit CpuExecutor(const CpuProgram& program, const BatchShard& shard = {});

  void reserve_memory();  // allocates the arena now instead of in the first pass

  // `sample_count` may be less than the program's batch size.
  void forward(const float* images, Index sample_count, std::span<const LayerWeights> packed_weights);
  // Packs each layer's weights just before use, into one reused buffer that stays in cache. `sampler` is set
  // only in a training step, where batch norm uses batch statistics instead of its running ones.
  void forward(const float* images, const float* weights, const std::optional<DropPathSampler>& sampler);

  // Before the backward pass, the caller replaces each output's logits by their gradient.
  float* get_logits(std::size_t output_index);

  // `gradient` is summed over the ranks. Entries of untrained parameters are not written.
  void backward(const float* weights, std::span<float> gradient);

  void update_running_statistics(float* weights) const;

 private:
  float* get_data(int layer_index, CpuProgram::Role role);
  Prologue make_output_prologue(int layer_index);
  std::vector<Prologue> make_input_prologues(int layer_index);
  Prologue make_gradient_prologue(int layer_index);
  Epilogue make_gradient_epilogue(const GradientEdge& edge);
  VoxelwiseOperation make_voxelwise_operation(int layer_index, const LayerWeights& weights) const;
  AttentionTensors get_attention_tensors(int layer_index);

  void run_forward_steps(const float* images, Index sample_count,
                         const std::function<const LayerWeights&(int layer_index)>& get_weights);
  void run_forward(int layer_index, const LayerWeights& weights);
  void run_output_gradient(int layer_index, const float* weights, float* gradient);
  void run_weight_gradient(int layer_index, float* gradient);
  void run_input_gradient(const Step& step);
  void run_voxelwise_parameter_gradient(int layer_index, float* weight_gradient, float* bias_gradient);
  void run_attention_gradient(const Step& step);
  void run_timed(int layer_index, std::string_view name, const std::function<void()>& function) const;

  const CpuProgram& program_;
  const FusedGraph& graph_ = program_.graph;
  BatchShard shard_;
  std::vector<NormState> norm_states_;  // indexed by layer
  Bytes arena_;
  Scratch scratch_;
  LayerWeights forward_weights_;
  PackedWeights backward_filter_;
  std::optional<DropPathSampler> sampler_;
  const float* images_ = nullptr;
  Index sample_count_ = 0, step_index_ = 0;
};

}  // namespace nnunet
