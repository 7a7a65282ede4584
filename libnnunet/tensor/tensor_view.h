// TensorView: a non-owning, read-only view of a contiguous (sample, channel, z, y, x) tensor on any device.
#pragma once

#include <span>

#include "base/error.h"
#include "tensor/data_type.h"
#include "tensor/device.h"
#include "tensor/shape.h"

namespace nnunet {

struct TensorView {
  const void* data = nullptr;
  DataType type = DataType::float32;
  Device device;
  Index batch_size = 0, channel_count = 0;
  Shape shape{};

  TensorView() = default;
  template <class T>
  TensorView(const T* values, Index batch_size, Index channel_count, const Shape& shape, Device device = {})
      : data(values),
        type(kDataType<T>),
        device(device),
        batch_size(batch_size),
        channel_count(channel_count),
        shape(shape) {}

  Index get_element_count() const { return batch_size * channel_count * compute_voxel_count(shape); }
  Index get_size_bytes() const { return get_element_count() * get_element_bytes(type); }

  template <class T>
  const T* get_data() const {
    require(type == kDataType<T>, ErrorCode::internal, "a tensor has data type {}; expected {}",
            static_cast<int>(type), static_cast<int>(kDataType<T>));
    return static_cast<const T*>(data);
  }

  template <class T>
  std::span<const T> get_host_values() const {
    require(!device.is_gpu(), ErrorCode::internal, "a tensor is on {}; expected cpu", device.to_string());
    return {get_data<T>(), static_cast<std::size_t>(get_element_count())};
  }
};

// One training batch. If it is on a GPU, its data is valid once the operations already enqueued on `producer`
// have completed.
struct BatchView {
  TensorView images;  // float32
  TensorView labels;  // int16, with one channel
  const Stream* producer = nullptr;
};

}  // namespace nnunet
