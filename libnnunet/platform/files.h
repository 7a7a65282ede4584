// File system helpers: whole-file reads, atomic writes, directory listings and scratch directories.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "platform/buffer.h"

namespace nnunet {

namespace fs = std::filesystem;

inline std::string_view as_string_view(const Bytes& bytes) { return {bytes.data(), bytes.size()}; }

template <class Range>
std::string_view as_byte_view(const Range& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(*values.data())};
}

Bytes read_file(const fs::path& file);

bool is_writable(const fs::path& path);

// Returns the device and inode numbers, which are equal for all links to one file, or nullopt if it is
// missing.
std::optional<std::pair<std::uint64_t, std::uint64_t>> get_inode(const fs::path& file);

// Returns text that changes with the file's inode, size or ctime. It is empty unless `file` is a regular
// file.
std::string get_file_signature(const fs::path& file);

// Writes to a hidden temporary file in the target's directory, with the same extension. `commit` renames it
// to the target; without `commit`, the destructor removes it.
class AtomicFile {
 public:
  explicit AtomicFile(fs::path target);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  const fs::path& get_temporary_path() const { return temporary_path_; }
  void append(std::string_view bytes);
  void flush_to_disk();  // for files that must survive a power cut, such as checkpoints
  void commit();

 private:
  fs::path target_path_;
  fs::path temporary_path_;
  int descriptor_ = -1;
};

void write_file(const fs::path& file, std::string_view bytes);
void copy_file_atomically(const fs::path& source, const fs::path& target);

// Returns the sorted entry names of `directory`, without hidden ones such as .DS_Store and ._case.nii.gz.
std::vector<std::string> list_directory(const fs::path& directory);

// Returns `name`, or throws unless it is a single path component that is not hidden. Prevents path traversal
// by names that were read from a file.
std::string validate_path_component(const std::string& name);

// Throws if `input` and `output` are the same file or directory, also through links.
void check_paths_differ(const fs::path& input, const fs::path& output);

// Moves the directory `source` to `target`. A directory that was at `target` ends up at `source`. The
// exchange is atomic where the file system supports it.
void swap_directory(const fs::path& source, const fs::path& target);

// Throws the error that `errno` describes for a write to `path`, unless `succeeded`.
void check_write(bool has_succeeded, const fs::path& path);

// Creates a hidden directory inside `parent`. The destructor removes it recursively.
class ScratchDirectory {
 public:
  explicit ScratchDirectory(const fs::path& parent_directory);
  ScratchDirectory(const ScratchDirectory&) = delete;
  ScratchDirectory& operator=(const ScratchDirectory&) = delete;
  ~ScratchDirectory();

  const fs::path& get_path() const { return path_; }

 private:
  fs::path path_;
};

}  // namespace nnunet
