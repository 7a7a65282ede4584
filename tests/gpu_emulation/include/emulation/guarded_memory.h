// Memory that ends at an inaccessible page, so that an overrun crashes at the faulty access.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <new>

namespace emulation {

// All bits set is a NaN in every floating-point type, so a read of memory that nothing has written shows in
// the result.
inline constexpr int kPoisonByte = 0xFF;

class GuardedMemory {
 public:
  static constexpr std::size_t kAlignment = 16;  // of the widest load

  // The bytes start as zeros, and take no physical memory until they are written.
  explicit GuardedMemory(std::size_t bytes) {
    const auto page = static_cast<std::size_t>(getpagesize());
    const std::size_t accessible = (bytes + page - 1) / page * page;
    mapped_bytes_ = accessible + 2 * page;
    mapping_ = static_cast<char*>(
        mmap(nullptr, mapped_bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    if (mapping_ == MAP_FAILED || mprotect(mapping_ + page, accessible, PROT_READ | PROT_WRITE) != 0)
      throw std::bad_alloc();
    data_ = mapping_ + page + (accessible - bytes) / kAlignment * kAlignment;
  }
  GuardedMemory(const GuardedMemory&) = delete;
  GuardedMemory& operator=(const GuardedMemory&) = delete;
  ~GuardedMemory() { munmap(mapping_, mapped_bytes_); }

  char* data() const { return data_; }

 private:
  char *mapping_, *data_;
  std::size_t mapped_bytes_;
};

}  // namespace emulation
