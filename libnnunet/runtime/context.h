// Context: the resource limits and callbacks that a caller passes to the library for one job. The library
// prints nothing and keeps no global state. Also a progress counter.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <string>

#include "base/error.h"
#include "base/stopwatch.h"
#include "platform/buffer.h"
#include "platform/machine.h"
#include "runtime/communicator.h"

namespace nnunet {

struct ProgressReport {
  std::string_view task_name;
  Index completed_count = 0;
  Index total_count = 0;
  double elapsed_seconds = 0;  // since the task began
};

// The callbacks may be called from any thread.
struct Context {
  int thread_count = get_available_thread_count();
  Index memory_budget_bytes = get_available_memory_bytes();
  bool verbose = false;
  std::function<void(std::string_view)> on_log;
  std::function<void(const ProgressReport&)> on_progress;
  const std::atomic<bool>* cancel_flag = nullptr;
  const Communicator* communicator = &Communicator::get_single_process();

  // Runs `job` in a TBB arena, so that all parallel loops inside it share `thread_count` threads.
  void run(const std::function<void()>& job) const;

  template <class... Args>
  void log(fmt::format_string<Args...> message, Args&&... args) const {
    if (on_log) on_log(fmt::format(message, std::forward<Args>(args)...));
  }

  bool is_cancelled() const { return cancel_flag != nullptr && cancel_flag->load(); }
  void check_cancelled() const {
    if (is_cancelled()) throw Cancelled();
  }

  // Throws if `bytes` exceeds `memory_budget_bytes`. `operation` is the subject of the error message.
  void require_memory(Index required_bytes, std::string_view operation) const;

  // Returns a copy without `on_progress`, for a subtask whose caller reports the progress.
  Context copy_without_progress() const;
};

// Counts the completed steps of a task and reports them to `Context::on_progress`. Thread-safe.
class Progress {
 public:
  Progress(const Context& context, std::string task_name, Index total_count);
  void advance(Index step_count = 1);

 private:
  const Context& context_;
  std::string task_name_;
  Index total_count_;
  Index completed_count_ = 0;
  Stopwatch stopwatch_;
  std::mutex mutex_;
};

}  // namespace nnunet
