#include "backends/cpu/kernels/peak.h"

#include "runtime/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/peak.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/operands-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nnunet::HWY_NAMESPACE {
namespace {

// Returns the number of floating-point operations. `result` only prevents dead-code elimination.
double run_fma_loop(float factor, float& result) {
  constexpr Index kIterationCount = 4'000'000;
  constexpr int kChainCount = 12;
  V chains[kChainCount];
  NNUNET_UNROLL for (int i = 0; i < kChainCount; ++i) chains[i] = broadcast(static_cast<float>(i));
  for (Index iteration = 0; iteration < kIterationCount; ++iteration) {
    NNUNET_UNROLL for (V& chain : chains) chain = hn::MulAdd(chain, broadcast(factor), broadcast(factor));
  }
  NNUNET_UNROLL for (const V& chain : chains) result += hn::GetLane(chain);
  return 2.0 * kIterationCount * kChainCount * kLanes;
}

}  // namespace
}  // namespace nnunet::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nnunet {

HWY_EXPORT(run_fma_loop);

double measure_peak_flops() {
  std::vector<float> results(get_thread_count());
  double max_flops = 0;
  for (int repeat = 0; repeat < 10; ++repeat) {
    std::atomic<double> operation_count = 0;
    const Stopwatch stopwatch;
    parallel_for(get_thread_count(),
                 [&](Index i) { operation_count += HWY_DYNAMIC_DISPATCH(run_fma_loop)(0.5F, results[i]); });
    max_flops = std::max(max_flops, operation_count / stopwatch.get_elapsed_seconds());
  }
  return max_flops;
}

}  // namespace nnunet
#endif
