// Gzip and zlib compression. Decompression verifies the checksums.
#pragma once

#include "platform/files.h"

namespace nnunet {

bool is_gzip(std::string_view bytes);

// Decompresses and concatenates all gzip members. Throws if the result exceeds `max_bytes`.
Bytes decompress_gzip(std::string_view compressed_data, Index max_bytes);
Bytes compress_gzip(std::string_view bytes);

// Decompresses one zlib or gzip stream. Throws if the result exceeds `max_bytes`.
Bytes decompress_stream(std::string_view compressed_data, Index max_bytes);

// Returns up to `max_bytes` bytes from the start of `file`, decompressed if it is gzipped.
std::string read_file_prefix(const fs::path& file, int max_bytes);

}  // namespace nnunet
