#include "runtime/openmp_thread.h"

#include <condition_variable>
#include <future>
#include <queue>
#include <thread>

namespace nnunet {
namespace {

class TaskQueue {
 public:
  TaskQueue() {
    std::thread([this] {
      while (true) pop()();
    }).detach();
  }

  void push(std::packaged_task<void()> task) {
    const std::scoped_lock lock(mutex_);
    tasks_.push(std::move(task));
    task_added_.notify_one();
  }

 private:
  std::packaged_task<void()> pop() {
    std::unique_lock lock(mutex_);
    task_added_.wait(lock, [this] { return !tasks_.empty(); });
    std::packaged_task<void()> task = std::move(tasks_.front());
    tasks_.pop();
    return task;
  }

  std::mutex mutex_;
  std::condition_variable task_added_;
  std::queue<std::packaged_task<void()>> tasks_;
};

}  // namespace

void run_on_openmp_thread(const std::function<void()>& function) {
  static auto* const queue =
      new TaskQueue;  // never destroyed, because its thread runs until the process exits
  std::packaged_task<void()> task(function);
  std::future<void> result = task.get_future();
  queue->push(std::move(task));
  result.get();
}

}  // namespace nnunet
