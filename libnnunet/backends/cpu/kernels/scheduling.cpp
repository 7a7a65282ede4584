#include "backends/cpu/kernels/scheduling.h"

#include <algorithm>
#include <cmath>

#include "runtime/parallel.h"

namespace nnunet {

Scratch::Scratch() : thread_buffers_(get_thread_count()) {}

float* Scratch::get_thread_buffer(Index float_count) {
  return ensure_capacity(thread_buffers_.at(get_thread_index()), float_count);
}

float* Scratch::ensure_capacity(Buffer<float>& buffer, Index float_count) {
  // At least 4 MiB, so that the buffer gets huge pages. With small pages, the cache set of a line depends on
  // the physical page, and conflicts are unpredictable.
  if (std::ssize(buffer) < float_count) buffer = Buffer<float>(std::max<Index>(float_count, 1 << 20));
  return buffer.data();
}

std::vector<WorkItem> make_work_items(Index step_count, Index panel_count, double load_cost) {
  const Index thread_count = get_thread_count();
  Index step_part_count = 1, panel_part_count = 1;
  double min_cost = INFINITY;
  for (Index panel_split_count = 1; panel_split_count <= std::min(panel_count, thread_count);
       ++panel_split_count) {
    const Index step_split_count = std::min(step_count, thread_count / panel_split_count);
    const double cost = static_cast<double>(ceil_div(step_count, step_split_count)) *
                        (static_cast<double>(ceil_div(panel_count, panel_split_count)) + load_cost);
    if (cost < min_cost)
      std::tie(min_cost, step_part_count, panel_part_count) =
          std::tuple(cost, step_split_count, panel_split_count);
  }
  // Extra items balance the load across threads. Each keeps at least 32 steps, to amortise its start-up cost.
  if (thread_count > 1) step_part_count *= std::clamp<Index>(step_count / step_part_count / 32, 1, 32);
  std::vector<WorkItem> items;
  for (Index s = 0; s < step_part_count; ++s) {
    for (Index p = 0; p < panel_part_count; ++p)
      items.push_back({Range::get_partition(step_count, step_part_count, s),
                       Range::get_partition(panel_count, panel_part_count, p)});
  }
  return items;
}

void PartialSums::reset(Epilogues epilogues, Range samples) {
  if (std::ranges::none_of(epilogues, [](const Epilogue& epilogue) { return epilogue.sums != nullptr; }))
    return;
  samples_ = samples;
  pitch_ = get_total_pitch(epilogues);
  values_.assign(samples.size() * 2 * pitch_, 0);
}

void PartialSums::reduce_sums(std::span<const PartialSums> partial_sums, Epilogues epilogues,
                              Index batch_size) {
  Index next_offset = 0;
  for (const Epilogue& epilogue : epilogues) {
    const Index pitch = epilogue.get_pitch(), offset = std::exchange(next_offset, next_offset + pitch);
    if (epilogue.sums == nullptr) continue;
    std::fill_n(epilogue.sums, batch_size * 2 * pitch, 0);
    for (const PartialSums& item_sums : partial_sums) {
      double* totals = epilogue.sums + item_sums.samples_.begin * 2 * pitch;
      for (Index row = 0; row < 2 * item_sums.samples_.size(); ++row) {
        for (Index c = 0; c < pitch; ++c)
          totals[row * pitch + c] += item_sums.values_[row * item_sums.pitch_ + offset + c];
      }
    }
  }
}

void Prefetcher::add_range(const float* data, Index pitch, Range channels, Index first_voxel,
                           Index voxel_count) {
  const Index begin = std::max<Index>(channels.begin, 0),
              channel_count = std::min(channels.end, pitch) - begin;
  if (data == nullptr || channel_count <= 0) return;
  if (channel_count == pitch) return add_range(data + first_voxel * pitch, voxel_count * pitch);
  for (Index i = first_voxel; i < first_voxel + voxel_count; ++i)
    add_range(data + i * pitch + begin, channel_count);
}

void Prefetcher::add_range(Prologues prologues, Range channels, Index first_voxel, Index voxel_count) {
  for (const Prologue& prologue : prologues) {
    if (prologue.is_planar) return;
    add_range(prologue.data, prologue.get_pitch(), channels, first_voxel, voxel_count);
    add_range(prologue.second_data, prologue.get_pitch(), channels, first_voxel, voxel_count);
    channels = {channels.begin - prologue.get_pitch(), channels.end - prologue.get_pitch()};
  }
}

void Prefetcher::add_range(Epilogues epilogues, Range channels, Index first_voxel, Index voxel_count,
                           bool use_streaming_stores) {
  for (const Epilogue& epilogue : epilogues) {
    if (epilogue.is_planar) return;
    if (epilogue.should_accumulate || !use_streaming_stores)
      add_range(epilogue.data, epilogue.get_pitch(), channels, first_voxel, voxel_count);
    add_range(epilogue.pre_activation.data, epilogue.get_pitch(), channels, first_voxel, voxel_count);
    channels = {channels.begin - epilogue.get_pitch(), channels.end - epilogue.get_pitch()};
  }
}

}  // namespace nnunet
