// Validates the element lengths of a DICOM file before GDCM parses it, and locates PixelData. GDCM trusts
// every length: it allocates up to 4 GiB for an element, and zero-fills a truncated value.
#include <cctype>
#include <fstream>
#include <spanstream>

#include "image/plugins/dicom_series.h"

namespace nnunet {
namespace {

using namespace tags;
using Tag = DicomDataSet::Tag;

constexpr Tag kTransferSyntaxUid = 0x0002'0010;
constexpr Index kUndefinedLength = 0xFFFF'FFFF;
constexpr int kMaxNestingDepth = 32;

class DicomElementScanner {
 public:
  DicomElementScanner(std::istream& stream, Index file_bytes) : stream_(stream), file_bytes_(file_bytes) {}

  std::string read_header() {
    return read_bytes_at(0, find_pixel_data() ? pixel_data_offset_ : parse_offset_);
  }

  DicomPixelLayout locate_pixel_data() {
    const std::optional<Element> pixel_data = find_pixel_data();
    require(pixel_data.has_value(), "the file is truncated, or lacks PixelData (7FE0,0010)");
    const Index offset = parse_offset_;
    skip_value(*pixel_data, file_bytes_, 0);  // anything after the pixels may be padding
    // GE's private syntax has little-endian elements and big-endian pixels.
    return {.offset = offset,
            .end = parse_offset_,
            .is_encapsulated = pixel_data->length == kUndefinedLength,
            .is_big_endian = is_big_endian_ || transfer_syntax_.starts_with("1.2.840.113619.5.2"),
            .has_word_vr = pixel_data->vr == "OW"};
  }

 private:
  struct Element {
    Tag tag;
    std::string vr;
    Index length;
  };

  // Stops after the header of the PixelData element.
  std::optional<Element> find_pixel_data() {
    skip_preamble();
    while (parse_offset_ < file_bytes_) {
      pixel_data_offset_ = parse_offset_;
      Element element = read_element_header(file_bytes_);
      check_valid(element.tag < kItem);
      if (element.tag == tags::kPixelData) return element;
      skip_value(element, file_bytes_, 0);
    }
    return std::nullopt;
  }

  void check_valid(bool is_valid) const {
    require(is_valid, "invalid element near byte {}: the file is damaged, or not DICOM", parse_offset_);
  }

  void require_bytes(Index byte_count, Index end) const {
    require(parse_offset_ + byte_count <= file_bytes_,
            "the file is truncated: found {} bytes; expected at least {}; copy it again", file_bytes_,
            parse_offset_ + byte_count);
    check_valid(parse_offset_ + byte_count <= end);
  }

  std::string read_bytes_at(Index begin, Index byte_count) {
    std::string bytes(std::min(byte_count, file_bytes_ - begin), '\0');
    if (const Index skip_bytes = begin - stream_offset_; skip_bytes >= 0 && skip_bytes < 4096) {
      stream_.ignore(skip_bytes);  // seeking would drop the stream's buffer
    } else {
      stream_.seekg(begin);
    }
    require(stream_.read(bytes.data(), std::ssize(bytes)).good(),
            "cannot read {} bytes at offset {}: the file changed while being read", bytes.size(), begin);
    stream_offset_ = begin + std::ssize(bytes);
    return bytes;
  }

  std::string consume_bytes(Index byte_count, Index end) {
    require_bytes(byte_count, end);
    return read_bytes_at(std::exchange(parse_offset_, parse_offset_ + byte_count), byte_count);
  }

  Index read_number(int width, Index end) {
    std::array<Index, 1> value{};
    convert_elements<Index>({'u', width, is_big_endian_}, consume_bytes(width, end), value);
    return value[0];
  }

  static bool is_valid_vr(const std::string& letters) {
    return letters.size() == 2 && std::isupper(static_cast<unsigned char>(letters[0])) != 0 &&
           gdcm::VR::IsValid(letters.c_str());
  }

  Element read_element_header(Index end) {
    const Index group = read_number(2, end);
    const auto tag = static_cast<Tag>(group << 16 | read_number(2, end));
    if (is_implicit_vr_ || group == 0xFFFE) return {tag, "", read_number(4, end)};
    const std::string vr = consume_bytes(2, end);
    check_valid(is_valid_vr(vr));
    if (gdcm::VR::GetLength(gdcm::VR::GetVRTypeFromFile(vr.c_str())) == 2)
      return {tag, vr, read_number(2, end)};
    consume_bytes(2, end);
    return {tag, vr, read_number(4, end)};
  }

  // Skips the preamble, which some files lack, and the file meta group. Implicit VR is detected from the
  // bytes, because some files declare an explicit VR transfer syntax but are implicit.
  void skip_preamble() {
    if (file_bytes_ >= 132 && read_bytes_at(128, 4) == "DICM") parse_offset_ = 132;
    require_bytes(8, file_bytes_);
    for (is_implicit_vr_ = !is_valid_vr(read_bytes_at(parse_offset_ + 4, 2));
         read_bytes_at(parse_offset_, 2) == std::string("\2\0", 2);) {
      const Element element = read_element_header(file_bytes_);
      std::string value = consume_bytes(element.length, file_bytes_);
      if (element.tag == kTransferSyntaxUid) transfer_syntax_ = std::move(value);
    }
    require(!transfer_syntax_.starts_with("1.2.840.10008.1.2.1.99"),
            "the deflated transfer syntax 1.2.840.10008.1.2.1.99 is not supported; save with another one");
    require_bytes(8, file_bytes_);
    is_implicit_vr_ = !is_valid_vr(read_bytes_at(parse_offset_ + 4, 2));
    is_big_endian_ = transfer_syntax_.starts_with("1.2.840.10008.1.2.2") ||
                     (transfer_syntax_.empty() && read_bytes_at(parse_offset_, 2) == std::string("\0\10", 2));
  }

  void skip_value(const Element& element, Index end, int depth) {
    const bool has_undefined_length = element.length == kUndefinedLength,
               is_pixel_data = element.tag == tags::kPixelData;
    if (!has_undefined_length) require_bytes(element.length, end);
    // An element with a defined length and no VR is parsed as a sequence only if it is public and starts with
    // an Item tag.
    const bool lacks_vr = is_implicit_vr_ || element.vr == "UN";
    const bool is_implicit_sequence = !has_undefined_length && lacks_vr && !is_pixel_data &&
                                      (element.tag >> 16) % 2 == 0 && element.length >= 8 &&
                                      read_bytes_at(parse_offset_, 4) == std::string("\xFE\xFF\0\xE0", 4);
    if (!has_undefined_length && !is_implicit_sequence && element.vr != "SQ") {
      parse_offset_ += element.length;
      return;
    }
    check_valid(depth < kMaxNestingDepth &&
                (is_pixel_data ? element.vr != "SQ" : lacks_vr || element.vr == "SQ"));
    const bool was_implicit_vr = std::exchange(is_implicit_vr_, lacks_vr);
    for_each_element(kSequenceDelimiter, element.length, end, [&](const Element& item, Index items_end) {
      check_valid(item.tag == kItem);
      if (is_pixel_data) {
        require_bytes(item.length, items_end);
        parse_offset_ += item.length;
        return;
      }
      for_each_element(kItemDelimiter, item.length, items_end,
                       [&](const Element& nested_element, Index item_end) {
                         check_valid(nested_element.tag < kItem);
                         skip_value(nested_element, item_end, depth + 1);
                       });
    });
    is_implicit_vr_ = was_implicit_vr;
  }

  // Visits the elements in the next `length` bytes or, if `length` is undefined, those before `delimiter`.
  void for_each_element(Tag delimiter, Index length, Index end,
                        const std::function<void(const Element&, Index)>& visit) {
    if (length != kUndefinedLength) {
      require_bytes(length, end);
      end = parse_offset_ + length;
    }
    while (length == kUndefinedLength || parse_offset_ < end) {
      const Element element = read_element_header(end);
      if (length == kUndefinedLength && element.tag == delimiter) return check_valid(element.length == 0);
      visit(element, end);
    }
  }

  std::istream& stream_;
  std::string transfer_syntax_;
  Index file_bytes_ = 0, parse_offset_ = 0, stream_offset_ = 0, pixel_data_offset_ = 0;
  bool is_implicit_vr_ = false, is_big_endian_ = false;
};

}  // namespace

std::string read_dicom_header_bytes(const fs::path& file) {
  std::ifstream stream(file, std::ios::binary);
  if (!stream) fail("the file cannot be read: {}", std::generic_category().message(errno));
  return DicomElementScanner(stream, static_cast<Index>(fs::file_size(file))).read_header();
}

DicomPixelLayout locate_dicom_pixel_data(std::string_view bytes) {
  std::ispanstream stream(bytes);
  return DicomElementScanner(stream, std::ssize(bytes)).locate_pixel_data();
}

}  // namespace nnunet
