// Direct convolution, for strided, transposed, pointwise and very small layers, and for the first layer.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/direct.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/direct-inl.h"
#include "backends/cpu/kernels/methods.h"
#include "runtime/parallel.h"

HWY_BEFORE_NAMESPACE();
namespace nnunet::HWY_NAMESPACE {
namespace {

constexpr Index kMaxRowsPerBlock = 48;
static_assert(kMaxRowsPerBlock <= kPlanarRows);

// Packed weights are (panel, phase, term, input channel, output channel in the panel).
void pack_weights_impl(const Convolution& convolution, Direction direction, const float* weights,
                       PackedWeights& packed_weights) {
  const bool is_forward = direction == Direction::forward;
  const std::vector<Index> input_offsets =
      is_forward ? convolution.compute_input_offsets() : convolution.compute_output_offsets();
  const std::vector<Index> output_offsets =
      is_forward ? convolution.compute_output_offsets() : convolution.compute_input_offsets();
  const Index channel_count = is_forward && convolution.is_input_planar
                                  ? convolution.get_input_channel_count()
                                  : std::ssize(input_offsets);
  const Index panel_count = ceil_div(std::ssize(output_offsets), kPanelWidth),
              tap_count = convolution.get_tap_count();
  const DirectPlan plan(convolution, direction);
  packed_weights.values.resize(panel_count * tap_count * channel_count * kPanelWidth);
  parallel_for_chunks(panel_count * channel_count, 64, [&](Index begin, Index end) HWY_ATTR {
    Buffer<float> gathered_taps(tap_count * kPanelWidth);
    for (Index i = begin; i < end; ++i) {
      const Index panel = i / channel_count, c = i % channel_count;
      gather_taps(weights, input_offsets[c], output_offsets, panel * kPanelWidth, tap_count,
                  gathered_taps.data());
      float* destination =
          packed_weights.values.data() + (panel * tap_count * channel_count + c) * kPanelWidth;
      for (const auto& phase : plan.phases) {
        for (const auto& term : phase.terms)
          destination = std::copy_n(gathered_taps.data() + term.tap * kPanelWidth, kPanelWidth, destination) +
                        (channel_count - 1) * kPanelWidth;
      }
    }
  });
}

struct DirectConvolution {
  DirectPlan plan;
  Prologues prologues;
  Epilogues epilogues;
  const float* weights;
  Index rows_per_block;
  bool use_streaming_stores;
  Index output_pitch = get_total_pitch(epilogues);
  RowGatherer gatherer{plan, prologues, {0, get_total_pitch(prologues)}, rows_per_block};

  Range get_step_rows(Index step) const {
    return {step * rows_per_block, std::min(plan.get_row_count(), (step + 1) * rows_per_block)};
  }

  // The terms per call of `multiply_matrices`: few enough for their weights to stay in the L1 cache.
  Index get_terms_per_call() const { return std::clamp<Index>(160 / gatherer.get_channel_count(), 1, 9); }

  // Returns a pointer to the weights of the next phase.
  const float* multiply_phase(const DirectPlan::Phase& phase, const float* lhs, const float* rhs,
                              Index row_count, float* products, Prefetcher& prefetcher) const {
    // The columns gathered from a planar tensor are contiguous and in term order, so they form one segment.
    const bool is_planar = prologues[0].is_planar;
    const Index term_count = is_planar ? 1 : std::ssize(phase.terms);
    MatrixProduct product{
        .channel_count = is_planar ? gatherer.get_column_count() : gatherer.get_channel_count(),
        .block_stride = gatherer.get_block_stride(),
        .is_planar = is_planar,
        .prefetch_step_bytes = ceil_div(kPanelWidth * sizeof(float), ceil_div(row_count, kMicroKernelRows))};
    Index term = 0;
    do {
      product.should_accumulate = term > 0;
      for (product.segment_count = 0; product.segment_count < get_terms_per_call() && term < term_count;
           ++term) {
        product.segments[product.segment_count++] = {
            lhs + gatherer.get_column_offset(phase.terms[term].read_index * product.channel_count), rhs};
        rhs += product.channel_count * kPanelWidth;
      }
      product.prefetch_address = reinterpret_cast<const char*>(rhs);
      multiply_matrices(product, row_count, products, prefetcher);
    } while (term < term_count);
    return rhs;
  }

  void write_products(const float* products, const RowRun& run, const Shape& offset, Index panel,
                      PartialSums& sums) const {
    const Index voxel = plan.locate_write(run, offset), x_stride = plan.destination_stride[2],
                row_count = run.row_count;
    products += run.first_row * kPanelWidth;
    if (const Epilogue& epilogue = epilogues[0]; epilogue.is_planar) {
      for (Index c = panel * kPanelWidth; c < std::min(epilogue.channel_count, (panel + 1) * kPanelWidth);
           ++c) {
        float* HWY_RESTRICT destination =
            epilogue.data +
            (run.sample * (epilogue.channel_count - 1) + c) * compute_voxel_count(plan.destination_shape) +
            voxel;
        const float bias = epilogue.bias != nullptr ? epilogue.bias[c] : 0;
        for (Index i = 0; i < row_count; ++i)
          destination[i * x_stride] = products[i * kPanelWidth + c % kPanelWidth] + bias;
      }
      return;
    }
    for (Index c = 0; c < std::min(kPanelWidth, output_pitch - panel * kPanelWidth); c += kLanes) {
      with_writer(epilogues, run.sample, panel * kPanelWidth + c, use_streaming_stores, sums,
                  [=](auto& writer) HWY_ATTR {
                    for (Index i = 0; i < row_count; ++i)
                      writer.write((voxel + i * x_stride) * writer.pitch,
                                   load_vector(products + i * kPanelWidth + c));
                  });
    }
  }

  void run_item(const WorkItem& item, PartialSums& sums, Scratch& scratch) const {
    float* lhs = scratch.get_thread_buffer(gatherer.get_float_count() + rows_per_block * kPanelWidth);
    float* products = lhs + gatherer.get_float_count();
    const Index voxels_per_sample = compute_voxel_count(plan.grid_shape);
    sums.reset(epilogues, {get_step_rows(item.steps.begin).begin / voxels_per_sample,
                           (get_step_rows(item.steps.end - 1).end - 1) / voxels_per_sample + 1});
    Index term_count = 0, call_count = 0;
    for (const auto& phase : plan.phases) {
      term_count += std::ssize(phase.terms);
      call_count += prologues[0].is_planar ? 1 : ceil_div(std::ssize(phase.terms), get_terms_per_call());
    }
    std::vector<RowRun> runs, next_runs;
    plan.list_runs(get_step_rows(item.steps.begin), next_runs);
    Prefetcher prefetcher;
    for (Index step = item.steps.begin; step < item.steps.end; ++step) {
      std::swap(runs, next_runs);
      gatherer.gather_rows(runs, lhs);
      prefetcher.clear();
      plan.list_runs(step + 1 < item.steps.end ? get_step_rows(step + 1) : Range{}, next_runs);
      plan.prefetch_reads(next_runs, prologues, {0, get_total_pitch(prologues)}, prefetcher);
      plan.prefetch_writes(next_runs, epilogues,
                           {item.panels.begin * kPanelWidth, item.panels.end * kPanelWidth},
                           use_streaming_stores, prefetcher);
      prefetcher.set_call_count(call_count * item.panels.size() * ceil_div(rows_per_block, kMicroKernelRows));
      const float* rhs =
          weights + item.panels.begin * term_count * gatherer.get_channel_count() * kPanelWidth;
      for (Index panel = item.panels.begin; panel < item.panels.end; ++panel) {
        for (const auto& phase : plan.phases) {
          rhs = multiply_phase(phase, lhs, rhs, get_step_rows(step).size(), products, prefetcher);
          for (const RowRun& run : runs) write_products(products, run, phase.offset, panel, sums);
        }
      }
    }
    hwy::FlushStream();
  }
};

void run_convolution_impl(const Convolution& convolution, Direction direction, Prologues prologues,
                          const PackedWeights& weights, Epilogues epilogues, Scratch& scratch) {
  DirectPlan plan(convolution, direction);
  const Index step_count = ceil_div(plan.get_row_count(), kMaxRowsPerBlock),
              rows_per_block = round_up(ceil_div(plan.get_row_count(), step_count), 4);
  const bool use_streaming_stores =
      should_use_streaming_stores(epilogues, plan.batch_size * compute_voxel_count(plan.destination_shape));
  const DirectConvolution kernel{std::move(plan),       prologues,      epilogues,
                                 weights.values.data(), rows_per_block, use_streaming_stores};
  const auto items = make_work_items(ceil_div(kernel.plan.get_row_count(), rows_per_block),
                                     ceil_div(kernel.output_pitch, kPanelWidth), 0.2);
  std::vector<PartialSums> sums(items.size());
  parallel_for(std::ssize(items), [&](Index i) { kernel.run_item(items[i], sums[i], scratch); });
  PartialSums::reduce_sums(sums, epilogues, convolution.batch_size);
}

}  // namespace
}  // namespace nnunet::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nnunet {

HWY_EXPORT(pack_weights_impl);
HWY_EXPORT(run_convolution_impl);

void pack_direct_weights(const Convolution& convolution, Direction direction, const float* weights,
                         PackedWeights& packed_weights) {
  HWY_DYNAMIC_DISPATCH(pack_weights_impl)(convolution, direction, weights, packed_weights);
}

void run_direct_convolution(const Convolution& convolution, Direction direction, Prologues prologues,
                            const PackedWeights& weights, Epilogues epilogues, Scratch& scratch) {
  HWY_DYNAMIC_DISPATCH(run_convolution_impl)(convolution, direction, prologues, weights, epilogues, scratch);
}

}  // namespace nnunet
#endif
