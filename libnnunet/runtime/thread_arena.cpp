#include "runtime/thread_arena.h"

#include <tbb/task_arena.h>

namespace nnunet {

struct ThreadArena::Impl : tbb::task_arena {
  using task_arena::task_arena;
};

ThreadArena::ThreadArena(int thread_count) : impl_(std::make_unique<Impl>(thread_count)) {}

ThreadArena::~ThreadArena() = default;

void ThreadArena::run(const std::function<void()>& job) const { impl_->execute(job); }

}  // namespace nnunet
