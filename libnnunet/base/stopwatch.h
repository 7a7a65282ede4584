// Stopwatch measures wall-clock time since its construction.
#pragma once

#include <chrono>

namespace nnunet {

class Stopwatch {
 public:
  double get_elapsed_seconds() const {
    return std::chrono::duration<double>(Clock::now() - start_time_).count();
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_time_ = Clock::now();
};

}  // namespace nnunet
