// Communicator: collective operations among the processes (ranks) of one job. All ranks must make the same
// calls in the same order. The base class implements the single-process case.
#pragma once

#include <span>
#include <string>

namespace nnunet {

class Communicator {
 public:
  Communicator() = default;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator() = default;

  int rank = 0, rank_count = 1;
  int local_rank = 0, local_rank_count = 1;  // on this machine

  bool is_root() const { return rank == 0; }

  // Sums `values` element-wise over all ranks, in place. Every rank gets the same result.
  virtual void all_reduce(std::span<double> /*values*/) const {}
  // Non-blocking version. `values` holds the sums after `wait_all_reduces` returns.
  virtual void start_all_reduce(std::span<float> /*values*/) const {}
  virtual void wait_all_reduces() const {}
  // Replaces `text` with that of rank 0.
  virtual void broadcast(std::string& /*text*/) const {}
  // Terminates all ranks, after an error that occurred only on this one.
  virtual void abort(int /*status*/) const {}

  // Returns true if `local_value` is true on any rank. Blocks until all ranks have called it.
  bool all_reduce_or(bool local_value) const {
    double true_count = local_value ? 1 : 0;
    all_reduce({&true_count, 1});
    return true_count > 0;
  }
  void barrier() const { all_reduce_or(true); }

  static const Communicator& get_single_process() {
    static const Communicator instance;
    return instance;
  }
};

}  // namespace nnunet
