// The weight gradient of a direct convolution.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/direct_gradient.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/direct-inl.h"
#include "backends/cpu/kernels/methods.h"

HWY_BEFORE_NAMESPACE();
namespace nnunet::HWY_NAMESPACE {
namespace {

constexpr Index kRowsPerBlock = kPlanarRows;

// Gathers the output gradient as right-hand matrices: (panel, row, channel in the panel).
void gather_output_gradient(const DirectPlan& plan, std::span<const RowRun> runs, Prologues output_gradient,
                            Range channels, float* destination) {
  for (const RowRun& run : runs) {
    const Index voxel = plan.locate_write(run, {}), row_count = run.row_count;
    for (Index c = 0; c < channels.size(); c += kLanes) {
      float* HWY_RESTRICT rows =
          destination + (c / kPanelWidth * kRowsPerBlock + run.first_row) * kPanelWidth + c % kPanelWidth;
      with_reader(output_gradient, run.sample, channels.begin + c, [=](const auto reader) HWY_ATTR {
        for (Index i = 0; i < row_count; ++i)
          store_vector(reader[(voxel + i) * reader.pitch], rows + i * kPanelWidth);
      });
    }
  }
}

void compute_gradient_block(const Convolution& convolution, const DirectPlan& plan, Prologues inputs,
                            Prologues output_gradient, const GradientWorkItem& item, Scratch& scratch) {
  const RowGatherer gatherer(plan, inputs, item.input_channels, kRowsPerBlock);
  const Index panel_count = ceil_div(item.output_channels.size(), kPanelWidth),
              sums_per_panel = compute_pitch(gatherer.get_column_count()) * kPanelWidth;
  const Index float_count =
      gatherer.get_float_count() + panel_count * (kRowsPerBlock * kPanelWidth + sums_per_panel);
  float* lhs = scratch.get_thread_buffer(float_count);
  float *rhs = lhs + gatherer.get_float_count(), *sums = rhs + panel_count * kRowsPerBlock * kPanelWidth;
  std::fill_n(lhs, float_count, 0);

  const auto get_step_rows = [&](Index step) {
    return Range{step * kRowsPerBlock, std::min(plan.get_row_count(), (step + 1) * kRowsPerBlock)};
  };
  const auto multiply_panel =
      inputs[0].is_planar ? multiply_transposed<LhsStrides<true>> : multiply_transposed<LhsStrides<false>>;
  std::vector<RowRun> runs;
  plan.list_runs(get_step_rows(item.steps.begin), runs);
  Prefetcher prefetcher;
  for (Index step = item.steps.begin; step < item.steps.end; ++step) {
    gatherer.gather_rows(runs, lhs);
    gather_output_gradient(plan, runs, output_gradient, item.output_channels, rhs);
    const Range next_rows = step + 1 < item.steps.end ? get_step_rows(step + 1) : Range{};
    plan.list_runs(next_rows, runs);
    prefetcher.clear();
    plan.prefetch_reads(runs, inputs, item.input_channels, prefetcher);
    prefetcher.add_range(output_gradient, item.output_channels, next_rows.begin, next_rows.size());
    prefetcher.set_call_count(panel_count * ceil_div(gatherer.get_column_count(), kGradientKernelRows));
    for (Index panel = 0; panel < panel_count; ++panel) {
      multiply_panel(std::array{Segment{lhs, rhs + panel * kRowsPerBlock * kPanelWidth}},
                     gatherer.get_column_count(), gatherer.get_block_stride(), get_step_rows(step).size(),
                     sums + panel * sums_per_panel, prefetcher);
    }
  }

  const std::vector<Index> input_offsets = convolution.compute_input_offsets(),
                           output_offsets = convolution.compute_output_offsets();
  for (Index panel = 0; panel < panel_count; ++panel) {
    for (Index c = 0; c < gatherer.get_channel_count(); ++c) {
      scatter_taps(sums + panel * sums_per_panel + c * kPanelWidth,
                   gatherer.get_channel_count() * kPanelWidth, convolution.get_tap_count(),
                   input_offsets[item.input_channels.begin + c],
                   std::span(output_offsets).first(item.output_channels.end),
                   item.output_channels.begin + panel * kPanelWidth, item.gradient);
    }
  }
}

void compute_weight_gradient_impl(const Convolution& convolution, Prologues inputs,
                                  const Prologue& output_gradient, float* gradient, Scratch& scratch) {
  const DirectPlan plan(convolution, Direction::forward);
  for_each_gradient_block(convolution, ceil_div(plan.get_row_count(), kRowsPerBlock), 32, 128, gradient,
                          scratch, [&](const GradientWorkItem& item) {
                            compute_gradient_block(convolution, plan, inputs, {&output_gradient, 1}, item,
                                                   scratch);
                          });
}

}  // namespace
}  // namespace nnunet::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nnunet {

HWY_EXPORT(compute_weight_gradient_impl);

void compute_direct_weight_gradient(const Convolution& convolution, Prologues inputs,
                                    const Prologue& output_gradient, float* gradient, Scratch& scratch) {
  HWY_DYNAMIC_DISPATCH(compute_weight_gradient_impl)(convolution, inputs, output_gradient, gradient, scratch);
}

}  // namespace nnunet
#endif
