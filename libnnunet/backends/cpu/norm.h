// Instance and batch normalization on the CPU, reduced to the scale and shift coefficients that a kernel's
// Prologue applies to a tensor or to its gradient.
#pragma once

#include "backends/cpu/kernels/operands.h"
#include "backends/formulas/norm.h"
#include "backends/loss.h"
#include "graph/fusion.h"

namespace nnunet {

// The statistics and coefficients of one layer. All arrays are indexed by (sample, padded channel).
class NormState {
 public:
  NormState() = default;
  NormState(Index batch_size, const Layer& layer);

  double* get_sums() { return sums_.data(); }  // an Epilogue writes these

  // Computes the mean and variance from the sums of a forward pass: per sample or, for batch norm, over the
  // batches of all ranks.
  void compute_statistics(Index batch_size, const BatchShard& shard);
  void load_running_statistics(const float* mean, const float* variance, const float* bias);
  void update_running_statistics(Index batch_size, float* mean, float* variance, const float* bias) const;
  void compute_coefficients(const float* norm_weight, const float* norm_bias);

  // Computes the gradient coefficients from the sums of a backward pass, and each parameter gradient that is
  // not null.
  void backward(Index batch_size, const BatchShard& shard, const float* norm_weight,
                float* norm_weight_gradient, float* norm_bias_gradient);
  void compute_bias_gradient(Index batch_size, float* gradient) const;

  Prologue make_prologue(const float* data, float slope) const {
    return {data, channel_count_, false, scale_.data(), shift_.data(), slope};
  }

  // Reads as the gradient of the normalization's input `data`, given the `gradient` of its output.
  Prologue make_gradient_prologue(const float* gradient, const float* data) const {
    return {gradient, channel_count_,        false, scale_.data(), gradient_shift_.data(), 1,
            data,     gradient_slope_.data()};
  }

 private:
  // Synchronized batch norm: replaces each sample's sums by their mean over the samples of all ranks. The
  // statistics are then those of the global batch, and the ranks' gradients sum to its gradient.
  void all_reduce_sums(Index batch_size, const BatchShard& shard);
  std::array<double, 2> sum_over_samples(Index first_sample, Index sample_count, Index channel) const;

  Index batch_size_ = 0, channel_count_ = 0, pitch_ = 0, voxel_count_ = 0;
  bool is_batch_norm_ = false;
  double epsilon_ = 0;
  std::vector<double> sums_;
  std::vector<NormMoments> moments_;
  std::vector<float> scale_, shift_, gradient_slope_, gradient_shift_;
};

}  // namespace nnunet
