// TaskGroup runs functions asynchronously on the caller's TBB arena.
#pragma once

#include <functional>
#include <memory>

namespace nnunet {

class TaskGroup {
 public:
  TaskGroup();
  TaskGroup(const TaskGroup&) = delete;
  TaskGroup& operator=(const TaskGroup&) = delete;
  ~TaskGroup();  // waits for all tasks, and discards their exceptions

  void run(std::function<void()> function);
  void wait();  // waits for all tasks, and rethrows the first exception

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace nnunet
