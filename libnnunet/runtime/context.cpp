#include "runtime/context.h"

#include "runtime/thread_arena.h"

namespace nnunet {

void Context::run(const std::function<void()>& job) const { ThreadArena(thread_count).run(job); }

void Context::require_memory(Index required_bytes, std::string_view operation) const {
  require(required_bytes <= memory_budget_bytes, ErrorCode::limit_exceeded,
          "{} needs about {:.2f} GB of memory, but the budget is {:.2f} GB (see `memory`)", operation,
          static_cast<double>(required_bytes) / 1e9, static_cast<double>(memory_budget_bytes) / 1e9);
}

Context Context::copy_without_progress() const {
  Context context_copy = *this;
  context_copy.on_progress = nullptr;
  return context_copy;
}

Progress::Progress(const Context& context, std::string task_name, Index total_count)
    : context_(context), task_name_(std::move(task_name)), total_count_(total_count) {}

void Progress::advance(Index step_count) {
  const std::scoped_lock lock(mutex_);
  completed_count_ += step_count;
  if (context_.on_progress)
    context_.on_progress({task_name_, completed_count_, total_count_, stopwatch_.get_elapsed_seconds()});
}

}  // namespace nnunet
