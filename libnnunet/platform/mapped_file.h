// MappedFile: a file that is mapped into memory.
#pragma once

#include <span>

#include "platform/files.h"

namespace nnunet {

class MappedFile {
 public:
  explicit MappedFile(const fs::path& file);  // for reading
  // For writing. Extends the existing `file` to `size_bytes`. Errors name `reported_path`.
  MappedFile(const fs::path& file, Index size_bytes, const fs::path& reported_path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  char* data() const { return mapping_.data(); }
  std::string_view get_bytes() const { return as_byte_view(mapping_); }

  // Removes the pages from this process's resident set. Their contents stay in the file.
  void release_pages() const { release_pages(get_bytes()); }
  void release_pages(std::string_view range) const;

 private:
  std::span<char> mapping_;
};

}  // namespace nnunet
