// A dedicated thread for calls into libraries that use OpenMP. OpenMP keeps a team of threads for each thread
// that has entered a parallel region, so calling from N different TBB workers would leave N * N threads.
#pragma once

#include <functional>

namespace nnunet {

// Blocks until `function` has run, and rethrows its exception. `function` is outside the caller's TBB arena.
void run_on_openmp_thread(const std::function<void()>& function);

}  // namespace nnunet
