// The element types that NumPy, PyTorch and image files store, and conversion from them.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "platform/buffer.h"
#include "tensor/shape.h"

namespace nnunet {

struct ElementType {
  char kind = 'f';  // 'f' float, 'i' signed, 'u' unsigned, 'b' bool, 'B' bfloat16
  int size_bytes = 4;
  bool is_byte_swapped = false;

  static ElementType parse(std::string_view numpy_name);  // such as "<f4"
  std::string get_numpy_name() const;
  bool operator==(const ElementType&) const = default;

  template <class T>
  static constexpr ElementType from_type() {
    if constexpr (std::is_floating_point_v<T>) return {'f', sizeof(T)};
    return {std::is_signed_v<T> ? 'i' : 'u', sizeof(T)};
  }
};

// Converts the first to.size() elements of `from`. T is float, double, std::int16_t or Index.
template <class T>
void convert_elements(ElementType type, std::string_view source, std::span<T> destination);

// Copies `values`, whose `strides` are in elements, into C order.
template <class T>
Buffer<T> to_c_order(const Buffer<T>& values, std::span<const Index> shape, std::span<const Index> strides) {
  Buffer<T> result(compute_element_count(shape));
  std::vector<Index> position(shape.size());
  Index source_index = 0;
  for (T& value : result) {
    value = values[source_index];
    for (auto axis = std::ssize(shape) - 1; axis >= 0; --axis) {
      source_index += strides[axis];
      if (++position[axis] < shape[axis]) break;
      source_index -= strides[axis] * std::exchange(position[axis], 0);
    }
  }
  return result;
}

// A non-owning view of an array's raw bytes.
struct ArrayView {
  ElementType type;
  std::vector<Index> shape;
  std::string_view bytes;
  std::vector<Index> strides;  // in elements; empty for C order

  void use_fortran_order();

  // Returns the number of elements that the shape and strides span. Throws if `bytes` holds fewer.
  Index validate_extent() const;

  // Converts the values to T, in C order.
  template <class T>
  Buffer<T> to_buffer() const {
    Buffer<T> stored_values(validate_extent());
    convert_elements<T>(type, bytes, stored_values);
    if (strides.empty()) return stored_values;
    return to_c_order(stored_values, shape, strides);
  }
};

}  // namespace nnunet
