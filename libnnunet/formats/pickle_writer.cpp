// PickleWriter: serialises JSON values and NumPy arrays as pickle opcodes.
#include <bit>

#include "formats/pickle.h"

namespace nnunet {

PickleWriter& PickleWriter::write_raw(std::string_view bytes) {
  bytes_ += bytes;
  return *this;
}

PickleWriter& PickleWriter::write_length_prefixed(char opcode, std::string_view bytes) {
  require(bytes.size() <= UINT32_MAX, ErrorCode::limit_exceeded,
          "a value of {} bytes is too large for a pickle", bytes.size());
  bytes_ += opcode;
  return write_raw(as_byte_view(std::array{static_cast<std::uint32_t>(bytes.size())})).write_raw(bytes);
}

PickleWriter& PickleWriter::write_value(const Json& value) {
  if (value.is_boolean()) return write_raw(value.get<bool>() ? "\x88" : "\x89");
  if (value.is_number_integer())
    return write_raw("\x8a\x08").write_raw(as_byte_view(std::array{value.get<Index>()}));
  if (value.is_number_float()) {
    return write_raw("G").write_raw(
        as_byte_view(std::array{std::byteswap(std::bit_cast<std::uint64_t>(value.get<double>()))}));
  }
  if (value.is_string()) return write_length_prefixed('X', value.get_ref<const std::string&>());
  if (value.is_array()) {
    open_list();
    for (const Json& element : value) this->write_value(element);
    return close_list();
  }
  if (!value.is_object()) return write_raw("N");
  open_dict();
  for (const auto& [key, element] : value.items()) write_length_prefixed('X', key).write_value(element);
  return close_dict();
}

PickleWriter& PickleWriter::write_tuple(const Json& values) {
  write_mark();
  for (const Json& element : values) write_value(element);
  return close_tuple();
}

PickleWriter& PickleWriter::write_global(std::string_view module, std::string_view name) {
  return write_raw(fmt::format("c{}\n{}\n", module, name));
}

PickleWriter& PickleWriter::write_array(const ArrayView& array) {
  const std::string type = array.type.get_numpy_name();
  // NumPy 1 and 2 both load pickles under the older module name.
  write_global("numpy.core.multiarray", "_reconstruct").write_mark().write_global("numpy", "ndarray");
  write_tuple(Json::array({0})).write_length_prefixed('B', "b").close_call();
  write_mark().write_value(1).write_tuple(array.shape);
  write_global("numpy", "dtype")
      .write_mark()
      .write_value(type.substr(1))
      .write_value(false)
      .write_value(true)
      .close_call();
  write_tuple({3, type.substr(0, 1), nullptr, nullptr, nullptr, -1, -1, 0}).write_raw("b");
  return write_value(false).write_length_prefixed('B', array.bytes).close_tuple().write_raw("b");
}

}  // namespace nnunet
