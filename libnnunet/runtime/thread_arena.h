// ThreadArena: a TBB arena that outlives one call, for objects whose asynchronous tasks span several calls.
#pragma once

#include <functional>
#include <memory>

namespace nnunet {

class ThreadArena {
 public:
  explicit ThreadArena(int thread_count);
  ThreadArena(const ThreadArena&) = delete;
  ThreadArena& operator=(const ThreadArena&) = delete;
  ~ThreadArena();

  // All parallel loops inside `job` share the arena's threads.
  void run(const std::function<void()>& job) const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace nnunet
