// Prefetches the samples of upcoming batches, as tasks on the shared thread pool.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>

#include "platform/buffer.h"

namespace nnunet {

class SampleQueue {
 public:
  // Produces one sample. The caller stores the results, in `compute_slot_count` slots of one batch each.
  using SampleProducer = std::function<void(Index slot, Index step, Index sample)>;

  static Index compute_slot_count(Index sample_count, int worker_count) {
    return 1 + std::max<Index>(1, worker_count / sample_count);
  }

  // At most `worker_count` samples of a batch are produced concurrently.
  SampleQueue(Index sample_count, Index first_step, int worker_count, SampleProducer produce_sample);
  SampleQueue(const SampleQueue&) = delete;
  SampleQueue& operator=(const SampleQueue&) = delete;
  ~SampleQueue();

  // Waits for the next batch and returns its slot index. The caller owns that slot until the next call.
  Index wait_for_next_slot();

  double get_busy_seconds() const { return busy_seconds_; }  // summed over the workers

 private:
  struct Slot;
  void schedule_batch(Slot& slot);

  Index sample_count_, next_step_;
  int worker_count_;
  SampleProducer produce_sample_;
  std::atomic<double> busy_seconds_ = 0;
  std::deque<std::unique_ptr<Slot>> slots_;  // the slot in use, then those being filled
};

}  // namespace nnunet
