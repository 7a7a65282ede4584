// Decodes DICOM pixels. GDCM only decompresses: it treats the unused bits and the sign differently for each
// codec, so those are handled here.
#include <gdcmException.h>
#include <gdcmPixmapReader.h>

#include <bit>
#include <cstring>

#include "image/plugins/dicom_series.h"

namespace nnunet {
namespace {

struct Codestream {
  int precision = 0;  // bits per sample; 0 unless it is JPEG-LS or JPEG 2000
  bool is_signed = false;
};

// `fragments` is the value of an encapsulated PixelData element.
Codestream parse_codestream(std::string_view fragments) {
  const auto get_byte = [&](std::size_t offset) -> int {
    return offset < fragments.size() ? static_cast<unsigned char>(fragments[offset]) : 0;
  };
  std::array<Index, 1> offset_table_bytes{};
  convert_elements<Index>({'u', 4}, fragments.substr(4), offset_table_bytes);
  fragments.remove_prefix(std::min<std::size_t>(fragments.size(), 16 + offset_table_bytes[0]));
  if (fragments.starts_with("\xFF\xD8")) {
    for (std::size_t offset = 2; get_byte(offset) == 0xFF;
         offset += 2 + 256 * get_byte(offset + 2) + get_byte(offset + 3)) {
      if (get_byte(offset + 1) == 0xF7) return {.precision = get_byte(offset + 4)};  // JPEG-LS frame header
    }
    return {};
  }
  // The SOC and SIZ markers, which may be inside a JP2 container.
  constexpr std::string_view kStartMarkers = "\xFF\x4F\xFF\x51";
  if (!fragments.starts_with(kStartMarkers) && !fragments.substr(0, 12).contains("jP  ")) return {};
  const std::size_t start_offset = fragments.find(kStartMarkers);
  if (start_offset == std::string_view::npos) return {};
  const int depth_byte = get_byte(start_offset + 42);
  return {.precision = (depth_byte & 0x7F) + 1, .is_signed = depth_byte >= 0x80};
}

template <class Sample>
void rescale_samples(const char* input, ElementType type, int significant_bits, const DicomSlice& slice,
                     std::span<float> values) {
  const int shift = 32 - significant_bits;
  const double slope = slice.slope, intercept = slice.intercept;
  for (std::size_t i = 0; i < values.size(); ++i) {
    Sample sample;
    std::memcpy(&sample, input + i * sizeof sample, sizeof sample);
    const std::uint32_t aligned_bits =
        static_cast<std::uint32_t>(type.is_byte_swapped ? std::byteswap(sample) : sample) << shift;
    const double stored_value = type.kind == 'i'
                                    ? static_cast<double>(static_cast<std::int32_t>(aligned_bits) >> shift)
                                    : static_cast<double>(aligned_bits >> shift);
    values[i] = static_cast<float>(stored_value * slope + intercept);
  }
}

// Whether all of the `samples`, of `sample_bytes` bytes each, are below 2^bit_count.
bool fit_in_bits(std::string_view samples, int sample_bytes, int bit_count) {
  for (std::size_t offset = 0; offset < samples.size(); offset += sample_bytes) {
    std::uint64_t sample = 0;
    std::memcpy(&sample, &samples[offset], sample_bytes);
    if (sample >> bit_count != 0) return false;
  }
  return true;
}

}  // namespace

DicomPixels::DicomPixels(Bytes bytes, const DicomSlice& slice)
    : bytes_(std::move(bytes)),
      type_{slice.format.is_signed ? 'i' : 'u', slice.format.bits_allocated / 8},
      significant_bits_(slice.format.bits_stored) {
  const DicomPixelLayout layout = locate_dicom_pixel_data(as_string_view(bytes_));
  if (layout.is_encapsulated) {
    try {
      decompress(slice, layout);
    } catch (const gdcm::Exception&) {  // a failed assertion, whose text is of no use to a user
      fail(
          "the compressed pixels with BitsAllocated {} and BitsStored {} cannot be decoded; decompress the "
          "file",
          slice.format.bits_allocated, slice.format.bits_stored);
    }
    return;
  }
  const Index expected_bytes = slice.frame_count * compute_voxel_count(slice.grid.shape) * type_.size_bytes;
  require(layout.end - layout.offset >= expected_bytes,
          "PixelData has {} bytes; the rows, columns and frames need {}", layout.end - layout.offset,
          expected_bytes);
  data_offset_ = layout.offset;
  type_.is_byte_swapped = layout.is_big_endian;
  if (layout.is_big_endian && layout.has_word_vr && type_.size_bytes == 1) {
    for (Index i = layout.offset; i + 1 < layout.end; i += 2) std::swap(bytes_[i], bytes_[i + 1]);
  }
}

void DicomPixels::decompress(const DicomSlice& slice, const DicomPixelLayout& layout) {
  const Codestream codestream =
      parse_codestream(as_string_view(bytes_).substr(layout.offset, layout.end - layout.offset));
  gdcm::PixmapReader reader;
  parse_dicom_bytes(reader, as_string_view(bytes_).substr(0, layout.end));
  gdcm::Pixmap& pixmap = reader.GetPixmap();
  // GDCM can neither clear the unused bits of 8-bit samples nor widen 8-bit JPEG-LS output.
  if (type_.size_bytes == 1 || (codestream.precision > 0 && codestream.precision <= 8))
    pixmap.SetPixelFormat(gdcm::PixelFormat(1, 8, 8, 7, pixmap.GetPixelFormat().GetPixelRepresentation()));
  type_.size_bytes = pixmap.GetPixelFormat().GetBitsAllocated() / 8;
  const Index expected_bytes = slice.frame_count * compute_voxel_count(slice.grid.shape) * type_.size_bytes;
  require((type_.size_bytes == 1 || type_.size_bytes == 2 || type_.size_bytes == 4) &&
              static_cast<Index>(pixmap.GetBufferLength()) == expected_bytes,
          "the compressed pixels decode to {} bytes; the rows, columns and frames need {}",
          pixmap.GetBufferLength(), expected_bytes);
  bytes_ = Bytes(expected_bytes);
  require(pixmap.GetBuffer(bytes_.data()),
          "the pixels are damaged, or their transfer syntax is not supported");

  // The codestream's precision overrides BitsStored, except for two's complement samples that were masked to
  // BitsStored and then encoded as unsigned.
  const bool has_masked_samples = slice.format.is_signed && !codestream.is_signed &&
                                  codestream.precision > significant_bits_ &&
                                  fit_in_bits(as_string_view(bytes_), type_.size_bytes, significant_bits_);
  if (codestream.precision > 0 && !has_masked_samples) significant_bits_ = codestream.precision;
  significant_bits_ = std::min(significant_bits_, 8 * type_.size_bytes);
}

void DicomPixels::read_frame(const DicomSlice& slice, std::span<float> values) const {
  const auto rescale_frame = type_.size_bytes == 1   ? rescale_samples<std::uint8_t>
                             : type_.size_bytes == 2 ? rescale_samples<std::uint16_t>
                                                     : rescale_samples<std::uint32_t>;
  rescale_frame(bytes_.data() + data_offset_ + slice.frame_index * std::ssize(values) * type_.size_bytes,
                type_, significant_bits_, slice, values);
}

bool have_equal_values(const DicomSlice& first, const DicomSlice& second) {
  if (first.frame_count > 1 || second.frame_count > 1) return read_file(first.file) == read_file(second.file);
  const auto read_values = [](const DicomSlice& slice) {
    return with_error_context(slice.get_name(), [&] {
      const DicomPixels pixels(read_file(slice.file), slice);
      Buffer<float> values(compute_voxel_count(slice.grid.shape));
      pixels.read_frame(slice, values);
      return values;
    });
  };
  return read_values(first) == read_values(second);
}

}  // namespace nnunet
