#include "image/tiff_decoder.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/error.h"
#include "formats/gzip.h"

namespace nnunet {
namespace {

// Copies `sample_count` samples to every `stride`-th element of `output`, widening them to `type` in the
// host's byte order. The byte-swap flag of `type` describes the file.
void unpack_samples(const char* input, Index sample_count, Index bits_per_sample, ElementType type,
                    char* output, Index stride) {
  const Index sample_bytes = type.size_bytes;
  if (bits_per_sample == 8 * sample_bytes && stride == 1) {
    std::copy_n(input, sample_count * sample_bytes, output);
    return;
  }
  for (Index i = 0; i < sample_count; ++i) {
    std::uint64_t value = 0;
    if (bits_per_sample == 8 * sample_bytes ||
        (bits_per_sample == 24 &&
         type.is_byte_swapped)) {  // libtiff has reversed the bytes of a big-endian file
      std::memcpy(&value, input + i * bits_per_sample / 8, bits_per_sample / 8);
    } else {  // a stream of bits, most significant first
      for (Index bit = i * bits_per_sample, end = bit + bits_per_sample; bit < end;) {
        const Index available_bit_count = 8 - bit % 8, bit_count = std::min(available_bit_count, end - bit);
        const unsigned byte = static_cast<unsigned char>(input[bit / 8]);
        value = value << bit_count | (byte >> (available_bit_count - bit_count) & ((1U << bit_count) - 1));
        bit += bit_count;
      }
    }
    if (type.kind == 'i')
      value = static_cast<std::int64_t>(value << (64 - bits_per_sample)) >> (64 - bits_per_sample);
    std::memcpy(output + i * stride * sample_bytes, &value, sample_bytes);
  }
}

}  // namespace

ElementType TiffPage::get_element_type() const {
  const char kind =
      sample_format == SAMPLEFORMAT_IEEEFP ? 'f' : (sample_format == SAMPLEFORMAT_INT ? 'i' : 'u');
  require(sample_format < SAMPLEFORMAT_COMPLEXINT, "complex samples (SampleFormat {}) are not supported",
          sample_format);
  require(kind == 'f' ? bits_per_sample == 16 || bits_per_sample == 32 || bits_per_sample == 64
                      : bits_per_sample >= 1 && bits_per_sample <= 64,
          "{} samples of {} bits are not supported", kind == 'f' ? "floating-point" : "integer",
          bits_per_sample);
  return {kind, static_cast<int>(std::bit_ceil(static_cast<unsigned>(ceil_div(bits_per_sample, 8))))};
}

TiffDecoder::TiffDecoder(const fs::path& file) {
  tiff_.reset(TIFFOpenExt(file.c_str(), "r", make_open_options().get()));
  check_valid(tiff_ != nullptr);
}

TiffDecoder::TiffDecoder(const Bytes& bytes) : memory_file_{as_string_view(bytes)} {
  const auto read_bytes = [](thandle_t handle, void* output, tmsize_t count) -> tmsize_t {
    auto& [source, offset] = *static_cast<MemoryFile*>(handle);
    const std::size_t size =
        offset < source.size() ? source.copy(static_cast<char*>(output), count, offset) : 0;
    offset += size;
    return static_cast<tmsize_t>(size);
  };
  const auto seek_offset = [](thandle_t handle, toff_t distance, int origin) -> toff_t {
    auto& [source, offset] = *static_cast<MemoryFile*>(handle);
    return offset = distance + (origin == SEEK_CUR ? offset : (origin == SEEK_END ? source.size() : 0));
  };
  const auto get_size = [](thandle_t handle) -> toff_t {
    return static_cast<MemoryFile*>(handle)->bytes.size();
  };
  const auto map_bytes = [](thandle_t handle, void** address, toff_t* size) {
    const std::string_view source = static_cast<MemoryFile*>(handle)->bytes;
    *address = const_cast<char*>(source.data());  // libtiff treats a mapping as read-only
    *size = source.size();
    return 1;
  };
  tiff_.reset(TIFFClientOpenExt(
      "", "r", &memory_file_, read_bytes, [](thandle_t, void*, tmsize_t) -> tmsize_t { return -1; },
      seek_offset, [](thandle_t) { return 0; }, get_size, map_bytes, [](thandle_t, void*, toff_t) {},
      make_open_options().get()));
  check_valid(tiff_ != nullptr);
}

std::unique_ptr<TIFFOpenOptions, decltype(&TIFFOpenOptionsFree)> TiffDecoder::make_open_options() {
  const auto handle_error = [](TIFF*, void* is_damaged, const char*, const char*, va_list) -> int {
    return *static_cast<bool*>(is_damaged) = true;
  };
  const auto handle_warning = [](TIFF*, void* is_damaged, const char*, const char* message, va_list) {
    *static_cast<bool*>(is_damaged) |= std::string_view(message).starts_with("IO error");
    return 1;
  };
  TIFFOpenOptions* options = TIFFOpenOptionsAlloc();
  TIFFOpenOptionsSetErrorHandlerExtR(options, handle_error, &is_damaged_);
  TIFFOpenOptionsSetWarningHandlerExtR(options, handle_warning, &is_damaged_);
  return {options, TIFFOpenOptionsFree};
}

std::string TiffDecoder::get_description() const {
  const char* description = nullptr;
  return TIFFGetField(tiff_.get(), TIFFTAG_IMAGEDESCRIPTION, &description) != 0 ? description : "";
}

bool TiffDecoder::has_alpha() const {
  std::uint16_t extra_sample_count = 0;
  const std::uint16_t* extra_sample_types = nullptr;
  TIFFGetField(tiff_.get(), TIFFTAG_EXTRASAMPLES, &extra_sample_count, &extra_sample_types);
  return extra_sample_count == 1 && extra_sample_types[0] != EXTRASAMPLE_UNSPECIFIED;
}

// A strip is treated as a tile that is as wide as the page.
void TiffDecoder::read_page(const TiffPage& page, char* output) {
  TIFF* tiff = tiff_.get();
  const int compression = get_tag(TIFFTAG_COMPRESSION);
  require(TIFFIsCODECConfigured(compression) != 0, "TIFF compression {} is not supported", compression);
  require(!has_ignored_predictor(),
          "a Predictor is not supported with TIFF compression {}; use deflate or LZW", compression);
  const bool is_planar = get_tag(TIFFTAG_PLANARCONFIG) == PLANARCONFIG_SEPARATE;
  if (get_tag(TIFFTAG_PHOTOMETRIC) == PHOTOMETRIC_YCBCR) {
    require(compression == COMPRESSION_JPEG && !is_planar,
            "YCbCr is supported only with interleaved JPEG compression (Compression is {}); save as RGB",
            compression);
    TIFFSetField(tiff, TIFFTAG_JPEGCOLORMODE, JPEGCOLORMODE_RGB);
  }
  const Index height = get_tag<std::uint32_t>(is_tiled() ? TIFFTAG_TILELENGTH : TIFFTAG_ROWSPERSTRIP);
  const Index width = is_tiled() ? get_tag<std::uint32_t>(TIFFTAG_TILEWIDTH) : page.width;
  ElementType type = page.get_element_type();
  type.is_byte_swapped = is_byte_swapped();
  const Index plane_count = is_planar ? page.samples_per_pixel : 1,
              samples_per_plane = page.samples_per_pixel / plane_count;
  const Index row_bytes =
      ceil_div(compute_element_count(std::array{width, samples_per_plane, page.bits_per_sample}), 8);
  check_valid(height > 0 && width > 0);
  const Index block_bytes =
      compute_element_count(std::array{is_tiled() ? height : std::min(height, page.height), row_bytes});
  // Bounds the allocation. The 64 MiB allows for tiles that are larger than a small page.
  check_valid(block_bytes <=
              (Index{64} << 20) + 4 * page.height * page.width * page.samples_per_pixel * type.size_bytes);
  Bytes block(block_bytes);
  const auto decode_block = is_tiled() ? TIFFReadEncodedTile : TIFFReadEncodedStrip;
  std::uint32_t block_index = 0;
  for (Index plane = 0; plane < plane_count; ++plane) {
    for (Index top = 0; top < page.height; top += height) {
      for (Index left = 0; left < page.width; left += width) {
        const Index row_count = std::min(height, page.height - top);
        check_valid(decode_block(tiff, block_index, block.data(), std::ssize(block)) >=
                    row_count * row_bytes);
        check_deflate_checksum(block_index++, block_bytes);
        for (Index y = 0; y < row_count; ++y) {
          unpack_samples(
              &block[y * row_bytes], std::min(width, page.width - left) * samples_per_plane,
              page.bits_per_sample, type,
              output + (((top + y) * page.width + left) * page.samples_per_pixel + plane) * type.size_bytes,
              plane_count);
        }
      }
    }
  }
}

// libtiff discards the Predictor tag if the codec has no predictor, so the page's entries are searched for
// it.
bool TiffDecoder::has_ignored_predictor() const {
  const TIFFField* field = TIFFFindField(tiff_.get(), TIFFTAG_PREDICTOR, TIFF_ANY);
  if (field == nullptr || TIFFFieldIsAnonymous(field) == 0) return false;
  const auto read_number = [&](std::uint64_t offset, int width) {
    std::array<Index, 1> number{};
    convert_elements<Index>({'u', width, is_byte_swapped()}, memory_file_.bytes.substr(offset), number);
    return number[0];
  };
  const bool is_big_tiff = TIFFIsBigTIFF(tiff_.get()) != 0;
  const int count_bytes = is_big_tiff ? 8 : 2, entry_bytes = is_big_tiff ? 20 : 12,
            value_offset = is_big_tiff ? 12 : 8;
  const std::uint64_t directory_offset = TIFFCurrentDirOffset(tiff_.get());
  for (Index index = 0; index < read_number(directory_offset, count_bytes); ++index) {
    const std::uint64_t entry_offset = directory_offset + count_bytes + index * entry_bytes;
    if (read_number(entry_offset, 2) == TIFFTAG_PREDICTOR)
      return read_number(entry_offset + value_offset, 2) > PREDICTOR_NONE;
  }
  return false;
}

void TiffDecoder::check_valid(bool is_valid) const {
  require(is_valid && !is_damaged_, "the file is truncated, damaged or not a TIFF; copy it again");
}

// libtiff stops decompressing once a block is full, so it skips the checksum of a stream that corruption has
// lengthened.
void TiffDecoder::check_deflate_checksum(std::uint32_t block_index, Index block_bytes) const {
  const int compression = get_tag(TIFFTAG_COMPRESSION);
  if ((compression != COMPRESSION_DEFLATE && compression != COMPRESSION_ADOBE_DEFLATE) ||
      get_tag(TIFFTAG_FILLORDER) != FILLORDER_MSB2LSB)
    return;
  Bytes compressed_bytes(
      std::min<std::uint64_t>(TIFFGetStrileByteCount(tiff_.get(), block_index), 2 * block_bytes + 1024));
  const auto read_block = is_tiled() ? TIFFReadRawTile : TIFFReadRawStrip;
  check_valid(read_block(tiff_.get(), block_index, compressed_bytes.data(), std::ssize(compressed_bytes)) ==
              std::ssize(compressed_bytes));
  decompress_stream(as_string_view(compressed_bytes), block_bytes);
}

}  // namespace nnunet
