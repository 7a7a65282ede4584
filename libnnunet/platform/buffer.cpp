#include "platform/buffer.h"

#include <sys/mman.h>

#include <new>

namespace nnunet {
namespace {

constexpr std::size_t kHugePageBytes = std::size_t{2} << 20;

std::align_val_t get_alignment(std::size_t size_bytes) {
  return std::align_val_t{size_bytes >= 2 * kHugePageBytes ? kHugePageBytes : 64};
}

}  // namespace

void* allocate_aligned(std::size_t size_bytes) {
  void* pointer = ::operator new(size_bytes, get_alignment(size_bytes));
  // With 4 KiB pages, the page faults cost more than most passes over the data.
  if (size_bytes >= 2 * kHugePageBytes) madvise(pointer, size_bytes, MADV_HUGEPAGE);
  return pointer;
}

void free_aligned(void* pointer, std::size_t size_bytes) noexcept {
  ::operator delete(pointer, get_alignment(size_bytes));
}

}  // namespace nnunet
