#include "formats/tensor_source.h"

namespace nnunet {

void TensorSource::read_values(const PickleValue& tensor, std::span<float> values) const {
  const TensorInfo info = describe_tensor(tensor);
  require(compute_element_count(info.shape) == std::ssize(values), "a tensor has {} values; expected {}",
          compute_element_count(info.shape), values.size());
  read_bytes(tensor, [&](std::string_view chunk) {
    const std::size_t element_count = chunk.size() / info.type.size_bytes;
    convert_elements(info.type, chunk, values.first(element_count));
    values = values.subspan(element_count);
  });
}

Buffer<float> TensorSource::read_tensor(const PickleValue& tensor) const {
  Buffer<float> values(compute_element_count(describe_tensor(tensor).shape));
  read_values(tensor, values);
  return values;
}

}  // namespace nnunet
