#include "tensor/shape.h"

#include <fmt/ranges.h>

#include "base/error.h"

namespace nnunet {

Index compute_element_count(std::span<const Index> shape) {
  Index element_count = 1;
  for (const Index length : shape) {
    if (length < 0 || __builtin_mul_overflow(element_count, length, &element_count) ||
        element_count > kMaxElementCount) {
      fail(length < 0 ? ErrorCode::invalid_input : ErrorCode::limit_exceeded,
           "the shape {} is invalid or past the limit of {} elements", fmt::join(shape, " x "),
           kMaxElementCount);
    }
  }
  return element_count;
}

}  // namespace nnunet
