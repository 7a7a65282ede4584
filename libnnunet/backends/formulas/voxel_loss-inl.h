// The per-voxel formulas of the Dice plus cross-entropy loss. `V` is float on the GPU, and a SIMD vector on
// the CPU.
//
// There is no include guard, because SIMD code must be compiled once for each instruction set. Include it
// inside a namespace that defines NNUNET_VOXEL_FUNCTION, V, and these functions of V: broadcast, compute_exp,
// compute_log1p, compute_abs, compute_max and select_by_sign (which returns its second argument if the first
// is >= 0).

NNUNET_VOXEL_FUNCTION V smooth_target(V one_hot, float label_smoothing, int class_count) {
  return one_hot * broadcast(1 - label_smoothing) +
         broadcast(label_smoothing / static_cast<float>(class_count));
}

// Both functions of a region's logit use exp(-|logit|), which cannot overflow.
NNUNET_VOXEL_FUNCTION V compute_exp_negative_abs(V logit) {
  return compute_exp(broadcast(0) - compute_abs(logit));
}

NNUNET_VOXEL_FUNCTION V compute_sigmoid(V logit, V exp_negative_abs) {
  return select_by_sign(logit, broadcast(1), exp_negative_abs) / (broadcast(1) + exp_negative_abs);
}

NNUNET_VOXEL_FUNCTION V compute_binary_cross_entropy(V logit, V exp_negative_abs, V one_hot) {
  return compute_max(logit, broadcast(0)) - logit * one_hot + compute_log1p(exp_negative_abs);
}

// The derivative of the Dice loss with respect to one class's probability.
NNUNET_VOXEL_FUNCTION V compute_dice_derivative(const DiceGradient& gradient, V one_hot) {
  return broadcast(gradient.target_coefficient) * one_hot + broadcast(gradient.constant_term);
}

// `mean_dice_derivative` is the sum of probability * dice_derivative over the classes of a softmax. Regions,
// which are independent sigmoids, ignore it.
NNUNET_VOXEL_FUNCTION V compute_logit_gradient(bool has_regions, V probability, V smoothed_target,
                                               V dice_derivative, V mean_dice_derivative,
                                               V cross_entropy_weight) {
  const V coupling = has_regions ? probability * dice_derivative : mean_dice_derivative;
  return cross_entropy_weight * (probability - smoothed_target) + probability * (dice_derivative - coupling);
}
