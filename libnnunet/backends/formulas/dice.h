// The per-class formulas of the soft Dice loss, compiled for both the CPU and the GPU.
#pragma once

#include "base/host_device.h"

namespace nnunet {

// With probability p and one-hot target y: d(loss) / dp = target_coefficient * y + constant_term.
struct DiceGradient {
  float target_coefficient = 0, constant_term = 0;
};

struct DiceTerm {
  double dice;
  DiceGradient gradient;  // of -gradient_weight * dice
};

// `intersection` is sum(p * y), and `cardinality` is sum(p + y).
NNUNET_HOST_DEVICE DiceTerm compute_dice_term(double intersection, double cardinality, double smooth,
                                              double gradient_weight) {
  constexpr double kMinDenominator = 1e-8;
  const bool is_clamped = cardinality + smooth < kMinDenominator;
  const double denominator = is_clamped ? kMinDenominator : cardinality + smooth;
  const double dice = (2 * intersection + smooth) / denominator;
  return {dice,
          {static_cast<float>(-2 * gradient_weight / denominator),
           static_cast<float>(is_clamped ? 0 : gradient_weight * dice / denominator)}};
}

}  // namespace nnunet
