#include "augment/sample_queue.h"

#include "runtime/context.h"
#include "runtime/task_group.h"

namespace nnunet {

struct SampleQueue::Slot {
  Index index = 0;
  std::atomic<Index> next_sample = 0;
  TaskGroup tasks;
};

SampleQueue::SampleQueue(Index sample_count, Index first_step, int worker_count,
                         SampleProducer produce_sample)
    : sample_count_(sample_count),
      next_step_(first_step),
      worker_count_(std::max(worker_count, 1)),
      produce_sample_(std::move(produce_sample)) {
  for (Index i = 0; i < compute_slot_count(sample_count, worker_count); ++i) {
    slots_.emplace_back(std::make_unique<Slot>())->index = i;
    if (i > 0) schedule_batch(*slots_.back());
  }
}

SampleQueue::~SampleQueue() {
  for (const auto& slot : slots_) slot->next_sample = sample_count_;
}

void SampleQueue::schedule_batch(Slot& slot) {
  slot.next_sample = 0;
  const auto run_worker = [this, &slot, step = next_step_++] {
    const Stopwatch stopwatch;
    for (Index sample = slot.next_sample++; sample < sample_count_; sample = slot.next_sample++)
      produce_sample_(slot.index, step, sample);
    busy_seconds_ += stopwatch.get_elapsed_seconds();
  };
  for (Index i = 0; i < std::min<Index>(worker_count_, sample_count_); ++i) slot.tasks.run(run_worker);
}

Index SampleQueue::wait_for_next_slot() {
  slots_[1]->tasks.wait();
  slots_.push_back(std::move(slots_.front()));
  slots_.pop_front();
  schedule_batch(*slots_.back());
  return slots_.front()->index;
}

}  // namespace nnunet
