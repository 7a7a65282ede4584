#include "formats/npz.h"

#include <fmt/ranges.h>
#include <algorithm>

#include <cstring>
#include <sstream>

#include "base/error.h"
#include "formats/zip.h"

namespace nnunet {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";

// Returns the text between `open_delimiter` and `close_delimiter` after `key` in a .npy header, which is a
// Python dict literal.
std::string_view find_npy_header_value(std::string_view header, std::string_view key, char open_delimiter,
                                       char close_delimiter) {
  const auto key_offset = header.find(key);
  const auto begin = key_offset == std::string_view::npos
                         ? key_offset
                         : header.find(open_delimiter, key_offset + key.size());
  const auto end = begin == std::string_view::npos ? begin : header.find(close_delimiter, begin + 1);
  require(end != std::string_view::npos, "the .npy header lacks the key {}", key);
  return header.substr(begin + 1, end - begin - 1);
}

constexpr std::size_t kPreambleBytes = 12;  // covers the magic string, the version and the header length

std::size_t parse_header_size(std::string_view bytes) {
  require(bytes.size() >= kPreambleBytes && bytes.starts_with(kMagic),
          "not a NumPy array: the .npy magic string or header length is missing");
  const std::size_t length_field_bytes = bytes[6] == 1 ? 2 : 4;
  std::uint32_t length = 0;
  std::memcpy(&length, bytes.data() + 8, length_field_bytes);
  require(length >= kPreambleBytes && length <= 1 << 16,
          "the .npy header declares a length of {} bytes; expected {} to 65536", length, kPreambleBytes);
  return 8 + length_field_bytes + length;
}

ArrayView parse_header(std::string_view header) {
  ArrayView array{ElementType::parse(find_npy_header_value(header, "'descr'", '\'', '\''))};
  std::istringstream shape_stream{std::string(find_npy_header_value(header, "'shape'", '(', ')'))};
  for (Index axis_length = 0; shape_stream >> axis_length; shape_stream.ignore())
    array.shape.push_back(axis_length);
  if (find_npy_header_value(header, "'fortran_order'", ' ', ',') == "True") array.use_fortran_order();
  return array;
}

std::string format_npy_header(ElementType type, std::span<const Index> shape) {
  std::string text = fmt::format("{{'descr': '{}', 'fortran_order': False, 'shape': ({},), }}",
                                 type.get_numpy_name(), fmt::join(shape, ", "));
  text.resize(round_up(std::ssize(text) + 11, 64) - 11, ' ');
  const std::size_t length = text.size() + 1;
  return fmt::format("{}\x01{}{}{}{}\n", kMagic, '\0', static_cast<char>(length % 256),
                     static_cast<char>(length / 256), text);
}

}  // namespace

void write_npy(const fs::path& file, const ArrayView& array) {
  write_file(file, format_npy_header(array.type, array.shape).append(array.bytes));
}

ArrayView parse_npy(std::string_view bytes) {
  const std::size_t header_bytes = parse_header_size(bytes);
  require(header_bytes <= bytes.size(), "the .npy header is cut short: found {} bytes; expected {}",
          bytes.size(), header_bytes);
  ArrayView array = parse_header(bytes.substr(0, header_bytes));
  array.bytes = bytes.substr(header_bytes);
  array.validate_extent();
  return array;
}

NpzReader::NpzReader(const fs::path& file, const std::string& key) : entry_(ZipReader(file), key + ".npy") {
  std::string header(kPreambleBytes, ' ');
  entry_.read(0, header);
  header.resize(parse_header_size(header));
  entry_.read(kPreambleBytes, std::span(header).subspan(kPreambleBytes));
  array_ = parse_header(header);
  header_bytes_ = std::ssize(header);
  if (array_.strides.empty()) return;
  Bytes bytes(entry_.size() - header_bytes_);
  entry_.read(header_bytes_, bytes);
  c_order_values_ =
      ArrayView{array_.type, array_.shape, as_string_view(bytes), array_.strides}.to_buffer<float>();
}

void NpzReader::read(Index first_index, std::span<float> destination) {
  const Index offset = header_bytes_ + first_index * array_.type.size_bytes;
  if (!array_.strides.empty()) {
    require(first_index + std::ssize(destination) <= std::ssize(c_order_values_),
            "the array is cut short: cannot read {} values at index {} of {}", destination.size(),
            first_index, c_order_values_.size());
    std::copy_n(c_order_values_.begin() + first_index, destination.size(), destination.begin());
  } else if (array_.type == ElementType::from_type<float>()) {
    entry_.read(offset, {reinterpret_cast<char*>(destination.data()), destination.size_bytes()});
  } else {
    Bytes bytes(destination.size() * array_.type.size_bytes);
    entry_.read(offset, bytes);
    convert_elements<float>(array_.type, as_string_view(bytes), destination);
  }
}

NpzWriter::NpzWriter(const fs::path& file, std::string key, std::span<const Index> shape)
    : file_(file), key_(std::move(key)), npy_file_(file) {
  const std::string header = format_npy_header(ElementType::from_type<float>(), shape);
  header_bytes_ = std::ssize(header);
  npy_file_.append(header);
}

void NpzWriter::commit() {
  // Deflate takes far longer than the other steps of prediction, and compresses floats poorly.
  ZipWriter archive(file_, /*should_compress=*/false);
  archive.add_file(key_ + ".npy", npy_file_.get_temporary_path());
  archive.commit();
}

}  // namespace nnunet
