#include "runtime/parallel.h"

#include <absl/cleanup/cleanup.h>
#include <tbb/parallel_for.h>
#include <tbb/parallel_pipeline.h>
#include <tbb/task_arena.h>
#include <tbb/task_group.h>

#include <algorithm>
#include <optional>

#include "runtime/task_group.h"

// Null unless the program is built with ThreadSanitizer.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" [[gnu::weak]] void __tsan_acquire(void* address);
extern "C" [[gnu::weak]] void __tsan_release(void* address);
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace nnunet {
namespace {

// ThreadSanitizer cannot see TBB's synchronisation. This class annotates the happens-before edges from the
// submission of a task to its start, and from its end to the return of the wait.
class TsanAnnotator {
 public:
  template <class Function>
  auto wrap_task(Function function) {
    return [this, function = std::move(function)](auto...) {
      call_hook(__tsan_acquire, submit_sync_object_);
      const absl::Cleanup release_guard = [&] { call_hook(__tsan_release, completion_sync_object_); };
      function();
    };
  }
  // Orders one call of a pipeline stage after the submission and after all earlier calls.
  auto make_stage_guard() {
    call_hook(__tsan_acquire, submit_sync_object_);
    call_hook(__tsan_acquire, completion_sync_object_);
    return absl::Cleanup([this] { call_hook(__tsan_release, completion_sync_object_); });
  }
  void annotate_submit() { call_hook(__tsan_release, submit_sync_object_); }
  auto make_wait_guard() {
    return absl::Cleanup([this] { call_hook(__tsan_acquire, completion_sync_object_); });
  }

 private:
  static void call_hook(void (*hook)(void*), Index& sync_object) {
    if (hook != nullptr) hook(&sync_object);
  }
  Index submit_sync_object_ = 0, completion_sync_object_ = 0;
};

void run_on_workers(Index count, Index worker_count, const std::function<void(Index)>& body) {
  if (std::min(count, worker_count) <= 1) {
    for (Index i = 0; i < count; ++i) body(i);
    return;
  }
  std::atomic<Index> next_index = 0;
  TsanAnnotator annotator;
  const auto worker_task = annotator.wrap_task([&] {
    try {
      for (Index i = next_index++; i < count; i = next_index++) body(i);
    } catch (...) {
      next_index = count;
      throw;
    }
  });
  annotator.annotate_submit();
  const auto wait_guard = annotator.make_wait_guard();
  // With a bound context, an exception in an enclosing loop would make this one return without running.
  tbb::task_group_context task_context(tbb::task_group_context::isolated);
  // Isolated, so that a thread waiting for this loop does not start on another case and delay its own.
  tbb::this_task_arena::isolate([&] {
    tbb::parallel_for(Index{0}, std::min(count, worker_count), worker_task, tbb::simple_partitioner(),
                      task_context);
  });
}

}  // namespace

struct TaskGroup::Impl {
  tbb::task_group tasks;
  TsanAnnotator annotator;
};

TaskGroup::TaskGroup() : impl_(std::make_unique<Impl>()) {}

TaskGroup::~TaskGroup() {
  try {
    wait();
  } catch (...) {  // NOLINT(bugprone-empty-catch): only wait() reports errors
  }
}

void TaskGroup::run(std::function<void()> function) {
  auto task = impl_->tasks.defer(impl_->annotator.wrap_task(std::move(function)));
  impl_->annotator.annotate_submit();
  impl_->tasks.run(std::move(task));
}

void TaskGroup::wait() {
  const auto wait_guard = impl_->annotator.make_wait_guard();
  impl_->tasks.wait();
}

int get_thread_count() { return tbb::this_task_arena::max_concurrency(); }

int get_thread_index() { return std::max(0, tbb::this_task_arena::current_thread_index()); }

void parallel_for(Index count, const std::function<void(Index)>& body) {
  run_on_workers(count, get_thread_count(), body);
}

void parallel_for_chunks(Index count, Index chunk_size, const std::function<void(Index, Index)>& body) {
  parallel_for(ceil_div(count, chunk_size), [&](Index chunk_index) {
    body(chunk_index * chunk_size, std::min(count, (chunk_index + 1) * chunk_size));
  });
}

void run_pipelined(Index item_count, Index max_active_count, std::span<const PipelineStage> stages) {
  if (std::min({item_count, max_active_count, Index{get_thread_count()}}) <= 1) {
    for (Index i = 0; i < item_count; ++i) {
      for (const PipelineStage& stage : stages) stage(i);
    }
    return;
  }
  // Exceptions are not left to TBB, which would also cancel the earlier items.
  std::mutex mutex;
  std::exception_ptr first_exception;
  std::atomic<Index> end_index = item_count;
  TsanAnnotator annotator;
  Index next_index = 0;
  tbb::filter<void, Index> filters(tbb::filter_mode::serial_in_order, [&](tbb::flow_control& control) {
    const auto guard = annotator.make_stage_guard();
    if (next_index >= end_index) control.stop();
    return next_index++;
  });
  for (const PipelineStage& stage : stages) {
    filters = filters & tbb::filter<Index, Index>(tbb::filter_mode::serial_in_order, [&](Index i) {
                const auto guard = annotator.make_stage_guard();
                try {
                  if (i < end_index) stage(i);
                } catch (...) {
                  const std::scoped_lock lock(mutex);
                  if (i < end_index) first_exception = std::current_exception();
                  end_index = std::min<Index>(end_index, i);
                }
                return i;
              });
  }
  annotator.annotate_submit();
  {
    const auto wait_guard = annotator.make_wait_guard();
    tbb::parallel_pipeline(max_active_count, filters & tbb::filter<Index, void>(
                                                           tbb::filter_mode::serial_in_order, [](Index) {}));
  }
  if (first_exception) std::rethrow_exception(first_exception);
}

void for_each_case(const Context& context, const std::string& task_name,
                   std::span<const std::string> case_names, Index bytes_per_case,
                   const std::function<void(Index)>& body) {
  context.require_memory(bytes_per_case, task_name + ": the largest case");
  const Index worker_count =
      std::min<Index>(get_thread_count(), context.memory_budget_bytes / std::max<Index>(bytes_per_case, 1));
  Progress progress(context, task_name, std::ssize(case_names));
  std::vector<std::optional<Error>> case_errors(case_names.size());
  run_on_workers(std::ssize(case_names), worker_count, [&](Index i) {
    context.check_cancelled();
    try {
      with_error_context(case_names[i], [&] { body(i); });
    } catch (const Error& error) {
      case_errors[i] = error;
    }
    if (context.verbose) context.log("{}: {}", task_name, case_names[i]);
    progress.advance();
  });
  std::vector<Error> errors;
  for (const std::optional<Error>& error : case_errors) {
    if (error) errors.push_back(*error);
  }
  fail_if_any(errors,
              fmt::format("{} failed for {} of {} cases", task_name, errors.size(), case_names.size()));
}

}  // namespace nnunet
