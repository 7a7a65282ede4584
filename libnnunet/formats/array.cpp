#include "formats/array.h"

#include <fmt/ranges.h>
#include <hwy/base.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/error.h"
#include "base/vectorize.h"

namespace nnunet {
namespace {

static_assert(std::endian::native == std::endian::little);

template <class From, class To>
NNUNET_VECTORIZED void convert_typed_elements(std::string_view bytes, bool is_byte_swapped, To* destination,
                                              Index element_count) {
  const char* source = bytes.begin();
  using RawBytes = std::array<char, sizeof(From)>;
  for (Index i = 0; i < element_count && (!is_byte_swapped || sizeof(From) == 1); ++i) {
    From value;
    std::memcpy(static_cast<void*>(&value), source + i * sizeof(From), sizeof(From));
    destination[i] = hwy::ConvertScalarTo<To>(value);
  }
  for (Index i = 0; i < element_count && is_byte_swapped && sizeof(From) > 1; ++i) {
    RawBytes raw_bytes;
    for (std::size_t b = 0; b < sizeof(From); ++b) raw_bytes[b] = source[(i + 1) * sizeof(From) - 1 - b];
    destination[i] = hwy::ConvertScalarTo<To>(std::bit_cast<From>(raw_bytes));
  }
}

}  // namespace

ElementType ElementType::parse(std::string_view numpy_name) {
  const bool is_byte_swapped = numpy_name.starts_with('>');
  const auto type_code_offset = numpy_name.find_first_not_of("<>|=");
  const std::string_view type_code = numpy_name.substr(std::min(type_code_offset, numpy_name.size()));
  require(type_code.size() == 2 && std::string_view("fiub").contains(type_code[0]) &&
              std::string_view("1248").contains(type_code[1]),
          "the NumPy dtype {:?} is not supported; expected f, i, u or b with a size of 1, 2, 4 or 8",
          numpy_name);
  return {type_code[0], type_code[1] - '0', is_byte_swapped};
}

std::string ElementType::get_numpy_name() const {
  return fmt::format("{}{}{}", size_bytes == 1 ? '|' : '<', kind, size_bytes);
}

template <class T>
void convert_elements(ElementType type, std::string_view source, std::span<T> destination) {
  require(source.size() / type.size_bytes >= destination.size(),
          "the data ends early: found {} bytes; expected {}", source.size(),
          destination.size() * type.size_bytes);
  const auto try_convert = [&]<class From>(char kind, From) {
    if (type.kind != kind || type.size_bytes != sizeof(From)) return false;
    convert_typed_elements<From>(source, type.is_byte_swapped, destination.data(), std::ssize(destination));
    return true;
  };
  const bool is_supported = try_convert('f', float{}) || try_convert('f', double{}) ||
                            try_convert('f', hwy::float16_t{}) || try_convert('B', hwy::bfloat16_t{}) ||
                            try_convert('b', std::uint8_t{}) || try_convert('u', std::uint8_t{}) ||
                            try_convert('u', std::uint16_t{}) || try_convert('u', std::uint32_t{}) ||
                            try_convert('u', std::uint64_t{}) || try_convert('i', std::int8_t{}) ||
                            try_convert('i', std::int16_t{}) || try_convert('i', std::int32_t{}) ||
                            try_convert('i', std::int64_t{});
  require(is_supported, "values of type {} are not supported", type.get_numpy_name());
}

template void convert_elements(ElementType, std::string_view, std::span<float>);
template void convert_elements(ElementType, std::string_view, std::span<double>);
template void convert_elements(ElementType, std::string_view, std::span<std::int16_t>);
template void convert_elements(ElementType, std::string_view, std::span<Index>);

void ArrayView::use_fortran_order() {
  strides.clear();
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    strides.push_back(compute_element_count(std::span(shape).first(axis)));
  }
}

Index ArrayView::validate_extent() const {
  const Index element_count = compute_element_count(shape),
              stored_count = std::ssize(bytes) / type.size_bytes;
  Index extent = element_count;
  if (!strides.empty() && element_count > 0) {
    require(strides.size() == shape.size(), "an array has {} strides; expected {}, one per axis",
            strides.size(), shape.size());
    extent = 1;
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      extent += compute_element_count(std::array{shape[axis] - 1, strides[axis]});
    }
  }
  require(std::max(element_count, extent) <= stored_count,
          "an array holds fewer values ({}) than its shape and strides require ({})", stored_count,
          std::max(element_count, extent));
  return extent;
}

}  // namespace nnunet
