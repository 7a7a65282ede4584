// Device identifies where a tensor is stored: host memory, or one GPU. Stream is a device's work queue.
#pragma once

#include <cstdint>
#include <string>

#include "base/index.h"

namespace nnunet {

enum class DeviceType : std::uint8_t { cpu, cuda };

struct Device {
  DeviceType type = DeviceType::cpu;
  int index = 0;

  bool is_gpu() const { return type != DeviceType::cpu; }
  std::string to_string() const { return is_gpu() ? "cuda:" + std::to_string(index) : "cpu"; }
  bool operator==(const Device&) const = default;
};

// Operations on a stream run in order, asynchronously to the host.
class Stream {
 public:
  virtual ~Stream() = default;

  // `source` and `destination` may each be in host or device memory.
  virtual void copy_bytes(const void* source, Index size_bytes, void* destination) const = 0;
  virtual void synchronize() const = 0;

  template <class T>
  void copy(const T* source, Index count, T* destination) const {
    copy_bytes(source, count * Index{sizeof(T)}, destination);
  }
};

}  // namespace nnunet
