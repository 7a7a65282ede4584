// A tree of Python objects whose tensors are stored separately, as in .pth and .safetensors files.
#pragma once

#include <functional>

#include "formats/pickle.h"

namespace nnunet {

struct TensorInfo {
  std::string identity;  // equal for references to the same stored values
  ElementType type;
  std::vector<Index> shape;
};

class TensorSource {
 public:
  // Receives consecutive chunks of whole elements.
  using ChunkConsumer = std::function<void(std::string_view)>;

  TensorSource() = default;
  TensorSource(const TensorSource&) = delete;
  TensorSource& operator=(const TensorSource&) = delete;
  virtual ~TensorSource() = default;

  virtual const PickleValue& get_root() const = 0;
  virtual bool is_tensor(const PickleValue& object) const = 0;

  // Both throw unless `tensor` is a tensor. The bytes are in C order.
  virtual TensorInfo describe_tensor(const PickleValue& tensor) const = 0;
  virtual void read_bytes(const PickleValue& tensor, const ChunkConsumer& consume) const = 0;

  virtual bool supports_concurrent_reads() const { return false; }

  // `values` must have the tensor's element count.
  void read_values(const PickleValue& tensor, std::span<float> values) const;
  Buffer<float> read_tensor(const PickleValue& tensor) const;
};

}  // namespace nnunet
