#include "formats/gzip.h"

#include <libdeflate.h>
#include <zlib.h>

#include <memory>

#include "base/error.h"

namespace nnunet {

namespace {

constexpr Index kMaxDeflateRatio = 1032;
constexpr const char* kCorruptDataMessage =
    "the compressed data is cut short, damaged, or longer than its header says; copy the file again";

auto make_decompressor() {
  return std::unique_ptr<libdeflate_decompressor, decltype(&libdeflate_free_decompressor)>(
      libdeflate_alloc_decompressor(), libdeflate_free_decompressor);
}

}  // namespace

bool is_gzip(std::string_view bytes) { return bytes.starts_with("\x1f\x8b"); }

Bytes decompress_stream(std::string_view compressed_data, Index max_bytes) {
  Bytes bytes(std::min(max_bytes, std::ssize(compressed_data) * kMaxDeflateRatio));
  std::size_t output_bytes = 0;
  const auto decompress = is_gzip(compressed_data) ? libdeflate_gzip_decompress : libdeflate_zlib_decompress;
  require(decompress(make_decompressor().get(), compressed_data.data(), compressed_data.size(), bytes.data(),
                     bytes.size(), &output_bytes) == LIBDEFLATE_SUCCESS,
          "{}", kCorruptDataMessage);
  bytes.resize(output_bytes);
  return bytes;
}

Bytes decompress_gzip(std::string_view compressed_data, Index max_bytes) {
  Bytes bytes(std::min(max_bytes, std::ssize(compressed_data) * kMaxDeflateRatio));
  const auto decompressor = make_decompressor();
  std::size_t total_output_bytes = 0;
  while (is_gzip(compressed_data)) {
    std::size_t consumed_bytes = 0, output_bytes = 0;
    const auto result = libdeflate_gzip_decompress_ex(
        decompressor.get(), compressed_data.data(), compressed_data.size(), bytes.data() + total_output_bytes,
        bytes.size() - total_output_bytes, &consumed_bytes, &output_bytes);
    require(result == LIBDEFLATE_SUCCESS, "{}", kCorruptDataMessage);
    compressed_data.remove_prefix(consumed_bytes);
    total_output_bytes += output_bytes;
  }
  bytes.resize(total_output_bytes);
  return bytes;
}

Bytes compress_gzip(std::string_view bytes) {
  const std::unique_ptr<libdeflate_compressor, decltype(&libdeflate_free_compressor)> compressor(
      libdeflate_alloc_compressor(2), libdeflate_free_compressor);
  Bytes compressed_data(libdeflate_gzip_compress_bound(compressor.get(), bytes.size()));
  compressed_data.resize(libdeflate_gzip_compress(compressor.get(), bytes.data(), bytes.size(),
                                                  compressed_data.data(), compressed_data.size()));
  return compressed_data;
}

std::string read_file_prefix(const fs::path& file, int max_bytes) {
  const std::unique_ptr<gzFile_s, decltype(&gzclose)> stream(gzopen(file.c_str(), "rbe"), gzclose);
  if (!stream) fail("cannot open the file: {}", std::generic_category().message(errno));
  gzbuffer(stream.get(), 512);  // zlib decompresses a whole buffer, even for a smaller read
  std::string bytes(max_bytes, '\0');
  bytes.resize(std::max(0, gzread(stream.get(), bytes.data(), max_bytes)));
  return bytes;
}

}  // namespace nnunet
