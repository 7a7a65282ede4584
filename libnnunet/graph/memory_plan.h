// The memory planner. It derives each buffer's lifetime from the steps that access it, and assigns offsets in
// one arena so that buffers with disjoint lifetimes share memory.
#pragma once

#include <functional>
#include <map>

#include "graph/schedule.h"

namespace nnunet {

// One of a layer's tensors. Each back end defines its own roles, such as the output and its gradient.
struct BufferId {
  int layer = kNoIndex;
  int role = 0;

  auto operator<=>(const BufferId&) const = default;
};

class MemoryPlan {
 public:
  MemoryPlan() = default;
  // `list_buffers` returns the buffers that a step reads or writes. Offsets are multiples of
  // `alignment_bytes`.
  MemoryPlan(const Schedule& schedule, const std::function<std::vector<BufferId>(const Step&)>& list_buffers,
             const std::function<Index(BufferId)>& get_size_bytes, Index alignment_bytes);

  Index get_arena_bytes() const { return arena_bytes_; }

  // Throws if `step_index` is outside the buffer's lifetime, where the memory may belong to another buffer.
  Index get_offset_bytes(BufferId buffer, Index step_index) const;

 private:
  struct Allocation {
    Index first_step = 0, last_step = 0;  // inclusive
    Index size_bytes = 0, offset_bytes = 0;
  };

  void assign_offsets();

  std::map<BufferId, Allocation> allocations_;
  Index arena_bytes_ = 0;
};

}  // namespace nnunet
