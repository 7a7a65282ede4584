#include "image/content_hash.h"

#include <algorithm>

#include "formats/hash.h"
#include "image/io.h"

namespace nnunet {

std::string combine_hashes(std::span<const std::string> hashes) {
  if (hashes.size() == 1) return hashes[0];
  Sha256 combined;
  for (const std::string& hash : hashes) combined.update(hash);
  return combined.finish();
}

Bytes HashingReader::read_file(const fs::path& file) {
  Bytes bytes = nnunet::read_file(file);
  if (is_enabled_) {
    std::string hash = compute_sha256(as_string_view(bytes));
    const std::scoped_lock lock(mutex_);
    file_hashes_[file] = std::move(hash);
  }
  return bytes;
}

std::string HashingReader::compute_image_hash(const fs::path& image) const {
  std::vector<std::string> hashes;
  for (const fs::path& file : list_image_files(image)) {
    const auto entry = file_hashes_.find(file);
    hashes.push_back(entry != file_hashes_.end() ? entry->second : compute_file_sha256(file));
  }
  // The files of a DICOM series are listed by name, which must not affect the hash.
  if (fs::is_directory(image)) std::ranges::sort(hashes);
  return combine_hashes(hashes);
}

std::string hash_image_files(std::span<const fs::path> images) {
  std::vector<std::string> hashes;
  for (const fs::path& image : images) hashes.push_back(HashingReader(false).compute_image_hash(image));
  return combine_hashes(hashes);
}

}  // namespace nnunet
