// Parallel loops. They run on the caller's TBB arena (Context::run), which limits the total thread count.
#pragma once

#include <functional>
#include <span>
#include <string>

#include "runtime/context.h"

namespace nnunet {

// The number of threads that a loop may use, and this thread's index among them.
int get_thread_count();
int get_thread_index();

// Calls body(i) for each i in [0, count). Indices are scheduled one at a time, so each call should take at
// least a few microseconds.
void parallel_for(Index count, const std::function<void(Index)>& body);

// Calls body(begin, end) on consecutive chunks of `chunk_size` indices. The chunk boundaries do not depend
// on the thread count.
void parallel_for_chunks(Index count, Index chunk_size, const std::function<void(Index, Index)>& body);

// Passes each index in [0, item_count) through all `stages`. A stage processes one item at a time, in order.
// Different stages overlap, with at most `max_active_count` items between the first stage and the last. If a
// stage throws, earlier items are completed, later ones are abandoned, and the exception is rethrown.
using PipelineStage = std::function<void(Index)>;
void run_pipelined(Index item_count, Index max_active_count, std::span<const PipelineStage> stages);

// Calls body(i) for each of `names`, with as many in parallel as fit in the memory budget at
// `bytes_per_case`. A failed case does not stop the others: one error at the end lists all failures.
void for_each_case(const Context& context, const std::string& task_name,
                   std::span<const std::string> case_names, Index bytes_per_case,
                   const std::function<void(Index)>& body);

}  // namespace nnunet
