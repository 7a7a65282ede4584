// Tests that sessions share one model's weights, on every back end.
#include "architectures/registry.h"
#include "helpers/helpers.h"
#include "inference/sliding_window.h"

namespace nnunet {
namespace {

void expect_concurrent_sessions_match_serial_results(const EngineOptions& engine) {
  constexpr int kSessionCount = 3;
  const Graph network = build_network(
      {.stages = {{4, {1, 3, 3}, {1, 1, 1}, 1, 1}, {8, {1, 3, 3}, {1, 2, 2}, 1}}}, 1, 3, {2, 8, 8});
  SlidingWindow window(engine, network, 2);
  for (const int fold : {0, 1}) window.add_fold(network.make_initial_weights(fold));
  const auto compute_logits = [&](std::uint64_t seed) {
    Random random{seed};
    const Image image(1, {3, 12, 12}, make_random_floats(3 * 12 * 12, random));
    Buffer<float> logits;
    Session session;
    window.predict_masks({}, session, image, {},
                         {[&](Index, std::span<const float> slice) { logits.append_range(slice); }});
    return logits;
  };
  std::vector<std::future<Buffer<float>>> results;
  for (int i = 0; i < kSessionCount; ++i)
    results.push_back(std::async(std::launch::async, compute_logits, i));
  for (const auto& result : results) result.wait();
  for (int i = 0; i < kSessionCount; ++i) EXPECT_EQ(results[i].get(), compute_logits(i));
  EXPECT_NE(compute_logits(0), compute_logits(1));
}

TEST(ConcurrentSessions, MatchSerialResultsOnCpu) {
  expect_concurrent_sessions_match_serial_results({.device = "cpu"});
}

TEST(ConcurrentSessions, MatchSerialResultsOnLibTorch) {
  SKIP_WITHOUT_PLUGIN("libtorch");
  expect_concurrent_sessions_match_serial_results({.engine = "plain"});
}

TEST(ConcurrentSessions, MatchSerialResultsOnGpu) {
  SKIP_WITHOUT_GPU();
  expect_concurrent_sessions_match_serial_results({.device = "cuda"});
}

}  // namespace
}  // namespace nnunet
