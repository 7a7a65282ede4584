// The parallel loop of the kernels that visit each voxel once.
#if defined(NNUNET_VOXEL_RUNS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NNUNET_VOXEL_RUNS_INL_H
#undef NNUNET_VOXEL_RUNS_INL_H
#else
#define NNUNET_VOXEL_RUNS_INL_H
#endif

#include "backends/cpu/kernels/operands-inl.h"
#include "runtime/parallel.h"

HWY_BEFORE_NAMESPACE();
namespace nnunet::HWY_NAMESPACE {

// Voxels per run: few enough for their cache lines to stay in L1 from one channel vector to the next.
inline constexpr Index kRunLength = 32;

// Calls visitor(sample, first_voxel, run_length, sums) in parallel on runs of at most kRunLength voxels. No
// run crosses a multiple of `row_length`.
template <class Visitor>
void for_each_run(Index batch_size, Index voxels_per_sample, Index row_length, Epilogues epilogues,
                  Visitor visitor) {
  const Index runs_per_row = ceil_div(row_length, kRunLength),
              runs_per_sample = voxels_per_sample / row_length * runs_per_row;
  const auto items = make_work_items(batch_size * runs_per_sample, 1, 0);
  std::vector<PartialSums> sums(items.size());
  parallel_for(std::ssize(items), [&](Index i) HWY_ATTR {
    const Range runs = items[i].steps;
    sums[i].reset(epilogues, {runs.begin / runs_per_sample, (runs.end - 1) / runs_per_sample + 1});
    for (Index run = runs.begin; run < runs.end; ++run) {
      const Index x = run % runs_per_row * kRunLength;
      visitor(run / runs_per_sample, run / runs_per_row * row_length + x,
              std::min(kRunLength, row_length - x), sums[i]);
    }
  });
  PartialSums::reduce_sums(sums, epilogues, batch_size);
}

}  // namespace nnunet::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
