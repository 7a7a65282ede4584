// The threads and memory available to this process, given its CPU affinity, cgroup and Slurm allocation.
#pragma once

#include "base/index.h"

namespace nnunet {

int get_available_thread_count();
Index get_available_memory_bytes();

}  // namespace nnunet
