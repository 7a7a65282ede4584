// Compares each engine's logits and gradients with recorded ones, so that refactoring cannot change results.
// With NNUNET_RECORD_BASELINE set, the tests rewrite the files in tests/backends/baseline/ first.
#include <hwy/targets.h>

#include "backends/examples.h"
#include "base/version.h"
#include "formats/npz.h"

namespace nnunet {
namespace {

constexpr Index kNetworkCount = 16, kSketchSize = 256;

// Appends a count sketch of `values`: each value is added, with a pseudo-random sign, to one of kSketchSize
// sums. The relative error between two sketches estimates that between the full arrays.
void append_sketch(std::span<const float> values, Buffer<float>& sketches) {
  Random random{1};
  std::array<double, kSketchSize> sums{};
  for (std::size_t i = 0; i < values.size(); ++i)
    sums[i % kSketchSize] += random.bernoulli(0.5) ? values[i] : -values[i];
  for (const double sum : sums) sketches.push_back(static_cast<float>(sum));
}

// Returns (network, logits or gradient, kSketchSize).
Buffer<float> compute_sketches(const EngineOptions& options) {
  Buffer<float> sketches;
  for (int trial = 0; trial < kNetworkCount; ++trial) {
    TrainingConfig config = make_random_config(trial);
    // The recorded gradients are of a cross-entropy that is summed over regions if there is an ignore label.
    if (const LabelScheme& labels = config.loss.labels; labels.has_regions() && labels.ignore_label)
      config.loss.settings.cross_entropy = labels.get_output_channel_count();
    const TrainingExample example(config);
    const auto inference_session = make_inference_session(options, config.network, example.weights);
    append_sketch(inference_session->run(0, example.get_view().images).get_host_values<float>(), sketches);
    // At this slope, a pre-activation that another CPU rounds to the other side of 0 has a negligible effect.
    set_negative_slope(config.network, 0.998);
    const auto training_session = make_training_session(options, config, {example.weights});
    example.run_step(*training_session);
    append_sketch(training_session->get_gradient(), sketches);
  }
  return sketches;
}

void expect_matches_baseline(const EngineOptions& options) {
  const char* source_directory = std::getenv("NNUNET_SOURCE");
  ASSERT_NE(source_directory, nullptr) << "NNUNET_SOURCE is not set; run the test through ctest";
  const fs::path file = fs::path(source_directory) / "tests/backends/baseline" / (options.device + ".npz");
  const Buffer<float> actual = compute_sketches(options);
  if (std::getenv("NNUNET_RECORD_BASELINE") != nullptr) {
    NpzWriter writer(file, "sketches", std::array<Index, 3>{kNetworkCount, 2, kSketchSize});
    writer.append(actual);
    writer.commit();
  }
  Buffer<float> expected(actual.size());
  NpzReader(file, "sketches").read(0, expected);
  for (Index i = 0; i < 2 * kNetworkCount; ++i) {
    EXPECT_LT(compute_relative_error(std::span(actual).subspan(i * kSketchSize, kSketchSize),
                                     std::span(expected).subspan(i * kSketchSize, kSketchSize)),
              1e-5)
        << (i % 2 == 0 ? "logits" : "gradient") << " of network " << i / 2;
  }
}

TEST(Baseline, CpuEngineMatchesRecordedResults) {
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    expect_matches_baseline({.device = "cpu"});
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(Baseline, EmulatedGpuEngineMatchesRecordedResults) {
  if (!get_backend_names().contains("emulated CUDA"))
    GTEST_SKIP() << "the baseline is for the CUDA emulation";
  expect_matches_baseline({.device = "cuda", .precision = "fp32"});
}

}  // namespace
}  // namespace nnunet
