#include "graph/memory_plan.h"

#include <algorithm>

#include "base/error.h"

namespace nnunet {

MemoryPlan::MemoryPlan(const Schedule& schedule,
                       const std::function<std::vector<BufferId>(const Step&)>& list_buffers,
                       const std::function<Index(BufferId)>& get_size_bytes, Index alignment_bytes) {
  for (Index i = 0; i < std::ssize(schedule.steps); ++i) {
    for (const BufferId buffer : list_buffers(schedule.steps[i]))
      allocations_.try_emplace(buffer, Allocation{.first_step = i}).first->second.last_step = i;
  }
  // The padding keeps equal-sized tensors, which kernels read together, from mapping to the same cache sets.
  const Index padding_bytes = 21 * alignment_bytes;
  for (auto& [buffer, allocation] : allocations_)
    allocation.size_bytes = round_up(get_size_bytes(buffer), alignment_bytes) + padding_bytes;
  assign_offsets();
}

// Puts each allocation, largest first, in the lowest gap that is free throughout its lifetime.
void MemoryPlan::assign_offsets() {
  std::vector<Allocation*> sorted_allocations;
  for (auto& [buffer, allocation] : allocations_) sorted_allocations.push_back(&allocation);
  std::ranges::stable_sort(sorted_allocations, std::greater(), &Allocation::size_bytes);
  std::vector<const Allocation*> assigned_allocations;  // sorted by offset
  for (Allocation* allocation : sorted_allocations) {
    for (const Allocation* other : assigned_allocations) {
      if (other->last_step < allocation->first_step || allocation->last_step < other->first_step) continue;
      if (allocation->offset_bytes + allocation->size_bytes <= other->offset_bytes) break;
      allocation->offset_bytes = std::max(allocation->offset_bytes, other->offset_bytes + other->size_bytes);
    }
    assigned_allocations.insert(std::ranges::upper_bound(assigned_allocations, allocation->offset_bytes, {},
                                                         &Allocation::offset_bytes),
                                allocation);
    arena_bytes_ = std::max(arena_bytes_, allocation->offset_bytes + allocation->size_bytes);
  }
}

Index MemoryPlan::get_offset_bytes(BufferId buffer, Index step_index) const {
  const auto entry = allocations_.find(buffer);
  require(entry != allocations_.end() && entry->second.first_step <= step_index &&
              step_index <= entry->second.last_step,
          ErrorCode::internal, "step {} accesses buffer {} of layer {} outside its planned lifetime",
          step_index, buffer.role, buffer.layer);
  return entry->second.offset_bytes;
}

}  // namespace nnunet
