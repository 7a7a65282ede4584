// Tests the loss on inputs whose value is known in closed form.
#include "backends/loss.h"

#include <numbers>

#include "helpers/helpers.h"

namespace nnunet {
namespace {

// All logits are 0, and the first half of the voxels has `ignore_label`.
double compute_uniform_loss(const LossSettings& settings, const std::string& label_scheme,
                            Label ignore_label) {
  constexpr Index kVoxelCount = 200;
  Buffer<float> logits(2 * kVoxelCount, 0);
  Buffer<Label> labels(kVoxelCount, 1);
  std::fill_n(labels.begin(), kVoxelCount / 2, ignore_label);
  return compute_loss({settings, parse_label_scheme(label_scheme)}, 1, kVoxelCount, logits.data(),
                      labels.data(), std::nullopt);
}

TEST(Loss, TopKSelectsOnlyAmongAnnotatedVoxels) {
  EXPECT_NEAR(compute_uniform_loss({.dice = 0, .top_k_percent = 80},
                                   R"({"labels": {"background": 0, "a": 1, "ignore": 2}})", 2),
              std::numbers::ln2, 1e-6);
}

TEST(Loss, RegionCrossEntropyIsMeanOverRegionsWithIgnoreLabel) {
  EXPECT_NEAR(
      compute_uniform_loss(
          {.dice = 0},
          R"({"labels": {"background": 0, "a": [1, 2], "b": 2, "ignore": 3}, "regions_class_order": [1, 2]})",
          3),
      std::numbers::ln2, 1e-6);
}

}  // namespace
}  // namespace nnunet
