// Buffer, a std::vector for large arrays: 64-byte aligned, on huge pages from 4 MiB, and not zeroed on
// resize.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/index.h"

namespace nnunet {

void* allocate_aligned(std::size_t size_bytes);
void free_aligned(void* pointer, std::size_t size_bytes) noexcept;

template <class T>
struct BufferAllocator {
  using value_type = T;
  BufferAllocator() = default;
  template <class U>
  explicit BufferAllocator(const BufferAllocator<U>&) {}

  T* allocate(std::size_t element_count) {
    return static_cast<T*>(allocate_aligned(element_count * sizeof(T)));
  }
  void deallocate(T* pointer, std::size_t element_count) noexcept {
    free_aligned(pointer, element_count * sizeof(T));
  }
  void construct(T*) noexcept {}
  bool operator==(const BufferAllocator&) const = default;
};

template <class T>
using Buffer = std::vector<T, BufferAllocator<T>>;

using Bytes = Buffer<char>;

}  // namespace nnunet
