// The content hash of an image, computed from the bytes that its decoder reads.
#pragma once

#include <map>
#include <mutex>
#include <span>

#include "platform/files.h"

namespace nnunet {

// A single hash is returned unchanged. The result depends on the order of `hashes`.
std::string combine_hashes(std::span<const std::string> hashes);

// Decoders read whole files through this class, so that hashing needs no second read.
class HashingReader {
 public:
  explicit HashingReader(bool is_enabled) : is_enabled_(is_enabled) {}

  // Returns the bytes of `file`, and records their hash if hashing is enabled. Thread-safe.
  Bytes read_file(const fs::path& file);

  // The combined hash of list_image_files(image). Files not read through `read_file` are hashed from disk.
  std::string compute_image_hash(const fs::path& image) const;

 private:
  bool is_enabled_;
  std::mutex mutex_;
  std::map<fs::path, std::string> file_hashes_;
};

}  // namespace nnunet
