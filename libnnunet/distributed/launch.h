// Launching and initialising a multi-process job with MPI.
#pragma once

#include <memory>

#include "runtime/context.h"

namespace nnunet {

// True if mpirun or srun started this process as one of several ranks.
bool is_multi_rank_launch();

// Initialises MPI, selects this rank's GPU, limits the threads and memory of `context` to this rank's part of
// the node, and sets `context.communicator`. If `job_key` differs between ranks (one fold each, for example),
// `context.communicator` is left unchanged and the processes run independently.
std::unique_ptr<Communicator> initialize_communicator(Context& context, const std::string& job_key);

// Runs this executable under mpirun with `rank_count` ranks, and returns the exit status. Forwards
// cancellation to the ranks.
int launch_ranks(const Context& context, int rank_count, std::span<char* const> arguments);

// Calls `function`, which must not communicate, and then waits at a barrier. An exception is rethrown only
// after the barrier, so that it does not abort the other ranks' work.
void run_then_barrier(const Communicator& communicator, const std::function<void()>& function);

// The function table of the MPI plug-in.
struct MpiPluginTable {
  // Sets `cpu_sharer_count` to the number of local ranks with this process's CPU affinity.
  std::unique_ptr<Communicator> (*create_communicator)(int& cpu_sharer_count);
  std::string (*get_launcher_path)();
};

}  // namespace nnunet
