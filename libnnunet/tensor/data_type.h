// The element types of tensors, and the precisions of arithmetic on them.
#pragma once

#include <cstdint>
#include <type_traits>

namespace nnunet {

enum class DataType : std::uint8_t { float32, float16, bfloat16, int16 };

// tf32 stores float32, and rounds the operands of products to a 10-bit mantissa.
enum class Precision : std::uint8_t { fp32, tf32, fp16, bf16 };

template <class T>
  requires std::is_same_v<T, float> || std::is_same_v<T, std::int16_t>
inline constexpr DataType kDataType = std::is_same_v<T, float> ? DataType::float32 : DataType::int16;

constexpr DataType get_storage_type(Precision precision) {
  if (precision == Precision::fp16) return DataType::float16;
  return precision == Precision::bf16 ? DataType::bfloat16 : DataType::float32;
}

constexpr int get_element_bytes(DataType type) { return type == DataType::float32 ? 4 : 2; }
constexpr int get_element_bytes(Precision precision) {
  return get_element_bytes(get_storage_type(precision));
}

}  // namespace nnunet
