// The per-channel formulas of instance and batch normalisation, compiled for both the CPU and the GPU.
#pragma once

#include <cmath>

#include "base/host_device.h"

namespace nnunet {

// A convolution's bias cancels in normalisation and is never added, so these moments exclude it. The running
// mean includes it, as in PyTorch.
struct NormMoments {
  double mean = 0, variance = 0;
};

NNUNET_HOST_DEVICE NormMoments compute_norm_moments(double sum, double square_sum, double value_count) {
  const double mean = sum / value_count, variance = square_sum / value_count - mean * mean;
  return {mean, variance < 0 ? 0 : variance};
}

NNUNET_HOST_DEVICE NormMoments load_running_moments(float running_mean, float running_variance,
                                                    float convolution_bias) {
  return {running_mean - convolution_bias, running_variance};
}

NNUNET_HOST_DEVICE void update_running_moments(const NormMoments& moments, double value_count,
                                               float convolution_bias, float& running_mean,
                                               float& running_variance) {
  constexpr double kMomentum = 0.1;
  const double unbiased_variance = moments.variance * value_count / fmax(value_count - 1, 1.0);
  running_mean =
      static_cast<float>(running_mean + kMomentum * (moments.mean + convolution_bias - running_mean));
  running_variance =
      static_cast<float>(running_variance + kMomentum * (unbiased_variance - running_variance));
}

// y = scale * x + shift
struct NormAffine {
  float scale, shift;
};

NNUNET_HOST_DEVICE NormAffine compute_norm_affine(const NormMoments& moments, double epsilon, float weight,
                                                  float bias) {
  const double scale = weight * (1 / sqrt(moments.variance + epsilon));
  return {static_cast<float>(scale), static_cast<float>(bias - scale * moments.mean)};
}

// With g the gradient of y: dx = scale * g + slope * x + shift.
struct NormGradient {
  float slope, shift;
  double weight_gradient, bias_gradient;
};

// `sum` is sum(g), and `product_sum` is sum(g * x). With n the normalised value,
// dx = scale * (g - mean(g) - n * mean(g * n)).
NNUNET_HOST_DEVICE NormGradient compute_norm_gradient(const NormMoments& moments, double epsilon,
                                                      float weight, double sum, double product_sum,
                                                      double value_count) {
  const double inverse_std = 1 / sqrt(moments.variance + epsilon), scale = weight * inverse_std;
  const double normalized_product_sum = inverse_std * (product_sum - moments.mean * sum);
  const double slope = -scale * inverse_std * normalized_product_sum / value_count;
  return {static_cast<float>(slope), static_cast<float>(-scale * sum / value_count - slope * moments.mean),
          normalized_product_sum, sum};
}

}  // namespace nnunet
