// The threads and memory that one process may use when several share a machine or a Slurm allocation.
#pragma once

#include "base/index.h"

namespace nnunet {

// `local_rank_count` ranks run on this machine, and `cpu_sharer_count` of them have this process's CPU
// affinity. With counts of 1, these equal get_available_thread_count() and get_available_memory_bytes().
int get_thread_limit(int local_rank_count, int cpu_sharer_count);
Index get_memory_limit_bytes(int local_rank_count);  // bytes

}  // namespace nnunet
