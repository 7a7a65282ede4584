#include "backends/cpu/norm.h"

namespace nnunet {

NormState::NormState(Index batch_size, const Layer& layer)
    : batch_size_(batch_size),
      channel_count_(layer.channel_count),
      pitch_(compute_pitch(layer.channel_count)),
      voxel_count_(compute_voxel_count(layer.shape)),
      is_batch_norm_(layer.has_batch_norm()),
      epsilon_(layer.epsilon),
      sums_(2 * batch_size * pitch_),
      moments_(batch_size * pitch_),
      scale_(batch_size * pitch_),
      shift_(scale_),
      gradient_slope_(scale_),
      gradient_shift_(scale_) {}

std::array<double, 2> NormState::sum_over_samples(Index first_sample, Index sample_count,
                                                  Index channel) const {
  std::array<double, 2> totals{};
  for (Index row = 2 * first_sample; row < 2 * (first_sample + sample_count); ++row)
    totals[row % 2] += sums_[row * pitch_ + channel];
  return totals;
}

void NormState::all_reduce_sums(Index batch_size, const BatchShard& shard) {
  if (!is_batch_norm_ || !shard.is_distributed()) return;
  std::vector<double> totals(2 * pitch_);
  for (Index i = 0; i < 2 * batch_size * pitch_; ++i) totals[i % (2 * pitch_)] += sums_[i];
  shard.communicator->all_reduce(totals);
  for (Index i = 0; i < 2 * batch_size * pitch_; ++i)
    sums_[i] = totals[i % (2 * pitch_)] / static_cast<double>(batch_size + shard.remote_sample_count);
}

void NormState::compute_statistics(Index batch_size, const BatchShard& shard) {
  all_reduce_sums(batch_size, shard);
  const Index group_size = is_batch_norm_ ? batch_size : 1;
  const auto value_count = static_cast<double>(group_size * voxel_count_);
  for (Index first_sample = 0; first_sample < batch_size; first_sample += group_size) {
    for (Index c = 0; c < channel_count_; ++c) {
      const auto [sum, square_sum] = sum_over_samples(first_sample, group_size, c);
      for (Index sample = first_sample; sample < first_sample + group_size; ++sample)
        moments_[sample * pitch_ + c] = compute_norm_moments(sum, square_sum, value_count);
    }
  }
}

void NormState::load_running_statistics(const float* mean, const float* variance, const float* bias) {
  for (Index sample = 0; sample < batch_size_; ++sample) {
    for (Index c = 0; c < channel_count_; ++c)
      moments_[sample * pitch_ + c] = load_running_moments(mean[c], variance[c], bias[c]);
  }
}

void NormState::update_running_statistics(Index batch_size, float* mean, float* variance,
                                          const float* bias) const {
  const auto value_count = static_cast<double>(batch_size * voxel_count_);
  for (Index c = 0; c < channel_count_; ++c)
    update_running_moments(moments_[c], value_count, bias != nullptr ? bias[c] : 0, mean[c], variance[c]);
}

void NormState::compute_coefficients(const float* norm_weight, const float* norm_bias) {
  for (Index row_offset = 0; row_offset < batch_size_ * pitch_; row_offset += pitch_) {
    for (Index c = 0; c < channel_count_; ++c) {
      const NormAffine affine =
          compute_norm_affine(moments_[row_offset + c], epsilon_, norm_weight[c], norm_bias[c]);
      scale_[row_offset + c] = affine.scale;
      shift_[row_offset + c] = affine.shift;
    }
  }
}

void NormState::backward(Index batch_size, const BatchShard& shard, const float* norm_weight,
                         float* norm_weight_gradient, float* norm_bias_gradient) {
  all_reduce_sums(batch_size, shard);
  const Index group_size = is_batch_norm_ ? batch_size : 1;
  const auto value_count = static_cast<double>(group_size * voxel_count_);
  for (Index c = 0; c < channel_count_; ++c) {
    double weight_gradient_sum = 0, bias_gradient_sum = 0;
    for (Index first_sample = 0; first_sample < batch_size; first_sample += group_size) {
      const auto [sum, product_sum] = sum_over_samples(first_sample, group_size, c);
      const NormGradient gradient = compute_norm_gradient(moments_[first_sample * pitch_ + c], epsilon_,
                                                          norm_weight[c], sum, product_sum, value_count);
      for (Index sample = first_sample; sample < first_sample + group_size; ++sample) {
        gradient_slope_[sample * pitch_ + c] = gradient.slope;
        gradient_shift_[sample * pitch_ + c] = gradient.shift;
      }
      weight_gradient_sum += gradient.weight_gradient;
      bias_gradient_sum += gradient.bias_gradient;
    }
    if (norm_weight_gradient != nullptr) norm_weight_gradient[c] = static_cast<float>(weight_gradient_sum);
    if (norm_bias_gradient != nullptr) norm_bias_gradient[c] = static_cast<float>(bias_gradient_sum);
  }
}

void NormState::compute_bias_gradient(Index batch_size, float* gradient) const {
  for (Index c = 0; c < channel_count_; ++c)
    gradient[c] = static_cast<float>(sum_over_samples(0, batch_size, c)[0]);
}

}  // namespace nnunet
