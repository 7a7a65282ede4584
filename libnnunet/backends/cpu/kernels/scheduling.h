// Support for multi-threaded CPU kernels: scratch buffers, work items, partial sums and prefetching.
#pragma once

#include "backends/cpu/kernels/operands.h"

namespace nnunet {

class Scratch {
 public:
  Scratch();

  // The contents of a buffer are not preserved from one call to the next.
  float* get_thread_buffer(Index float_count);
  float* get_shared_buffer(Index float_count) { return ensure_capacity(shared_buffer_, float_count); }

 private:
  static float* ensure_capacity(Buffer<float>& buffer, Index float_count);
  std::vector<Buffer<float>> thread_buffers_;
  Buffer<float> shared_buffer_;
};

struct WorkItem {
  Range steps;   // blocks of voxels
  Range panels;  // blocks of output channels
};

// Splits by steps if there are enough for all threads, and otherwise by panels too. Items with the same steps
// each load the input of those steps; `load_cost` is the cost of one such load, in units of one panel.
std::vector<WorkItem> make_work_items(Index step_count, Index panel_count, double load_cost);

// One work item's contribution to Epilogue::sums. Contributions are added in a fixed order, so results are
// reproducible.
class PartialSums {
 public:
  void reset(Epilogues epilogues, Range samples);
  // Points to the first sum of the padded channel `channel`. The second sum is at offset `get_pitch()`.
  double* at(Index sample, Index channel) {
    return values_.data() + (sample - samples_.begin) * 2 * pitch_ + channel;
  }
  Index get_pitch() const { return pitch_; }

  static void reduce_sums(std::span<const PartialSums> partial_sums, Epilogues epilogues, Index batch_size);

 private:
  Range samples_;
  Index pitch_ = 0;
  std::vector<double> values_;
};

// A queue of memory ranges that a kernel prefetches in small batches between multiplications, so that the
// data of its next step is already cached.
class Prefetcher {
 public:
  void clear() {
    ranges_.clear();
    next_range_ = 0;
    line_count_ = 0;
  }

  void add_range(const float* data, Index float_count) {
    if (float_count <= 0) return;
    ranges_.emplace_back(data, data + float_count);
    line_count_ += float_count / kCacheLineFloats;
  }
  // Queue the padded channels `channels` of `voxel_count` consecutive voxels.
  void add_range(Prologues prologues, Range channels, Index first_voxel, Index voxel_count);
  void add_range(Epilogues epilogues, Range channels, Index first_voxel, Index voxel_count,
                 bool use_streaming_stores);

  void set_call_count(Index call_count) {
    lines_per_call_ = ceil_div(line_count_, std::max<Index>(call_count, 1));
  }

  void prefetch_batch() {
    for (Index remaining_line_count = lines_per_call_;
         remaining_line_count > 0 && next_range_ < ranges_.size();) {
      auto& [line, end] = ranges_[next_range_];
      for (; line < end && remaining_line_count > 0; line += kCacheLineFloats, --remaining_line_count)
        __builtin_prefetch(line, 0, 2);
      if (line >= end) ++next_range_;
    }
  }

 private:
  void add_range(const float* data, Index pitch, Range channels, Index first_voxel, Index voxel_count);

  std::vector<std::pair<const float*, const float*>> ranges_;
  std::size_t next_range_ = 0;
  Index line_count_ = 0, lines_per_call_ = 0;
};

}  // namespace nnunet
