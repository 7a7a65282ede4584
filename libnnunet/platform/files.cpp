#include "platform/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <random>

#include "base/error.h"

namespace nnunet {

void check_write(bool has_succeeded, const fs::path& path) {
  if (!has_succeeded)
    fail(ErrorCode::system, "cannot write {}: {}", path.string(), std::generic_category().message(errno));
}

Bytes read_file(const fs::path& file) {
  std::error_code error;
  const auto size_bytes = fs::file_size(file, error);
  require(!error, "cannot read {}: {}", file.string(), error.message());
  Bytes bytes(size_bytes);
  std::ifstream stream(file, std::ios::binary);
  if (!stream.read(bytes.data(), std::ssize(bytes))) {
    fail("cannot read {}: {}", file.string(), std::generic_category().message(errno));
  }
  return bytes;
}

bool is_writable(const fs::path& path) { return access(path.c_str(), W_OK) == 0; }

std::optional<std::pair<std::uint64_t, std::uint64_t>> get_inode(const fs::path& file) {
  struct stat status{};
  if (stat(file.c_str(), &status) != 0) return std::nullopt;
  return std::pair(status.st_dev, status.st_ino);
}

std::string get_file_signature(const fs::path& file) {
  struct stat status{};
  if (lstat(file.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return "";
  return fmt::format("{} {} {} {}", status.st_ino, status.st_size, status.st_ctim.tv_sec,
                     status.st_ctim.tv_nsec);
}

AtomicFile::AtomicFile(fs::path target) : target_path_(std::move(target)) {
  if (target_path_.has_parent_path()) fs::create_directories(target_path_.parent_path());
  temporary_path_ = target_path_.parent_path() /
                    fmt::format(".{:08x}.{}", std::random_device()(), target_path_.filename().string());
  descriptor_ = open(temporary_path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  check_write(descriptor_ >= 0, target_path_);
}

AtomicFile::~AtomicFile() {
  if (descriptor_ >= 0) close(descriptor_);
  if (!temporary_path_.empty()) unlink(temporary_path_.c_str());
}

void AtomicFile::append(std::string_view bytes) {
  while (!bytes.empty()) {
    const auto written_bytes = write(descriptor_, bytes.data(), bytes.size());
    check_write(written_bytes > 0, target_path_);
    bytes.remove_prefix(written_bytes);
  }
}

void AtomicFile::flush_to_disk() {
  // Reopens the file by path, because a library that was passed get_temporary_path() may have replaced it.
  close(descriptor_);
  descriptor_ = open(temporary_path_.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
  check_write(descriptor_ >= 0 && fsync(descriptor_) == 0, target_path_);
}

void AtomicFile::commit() {
  check_write(close(std::exchange(descriptor_, -1)) == 0, target_path_);
  check_write(rename(temporary_path_.c_str(), target_path_.c_str()) == 0, target_path_);
  temporary_path_.clear();
}

void write_file(const fs::path& file, std::string_view bytes) {
  AtomicFile output(file);
  output.append(bytes);
  output.commit();
}

void copy_file_atomically(const fs::path& source, const fs::path& target) {
  write_file(target, as_string_view(read_file(source)));
}

std::vector<std::string> list_directory(const fs::path& directory) {
  require(fs::is_directory(directory), "{} does not exist or is not a directory", directory.string());
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(directory)) {
    std::string name = entry.path().filename().string();
    if (!name.starts_with('.')) names.push_back(std::move(name));
  }
  std::ranges::sort(names);
  return names;
}

std::string validate_path_component(const std::string& name) {
  const bool is_valid = !name.empty() && !name.starts_with('.') &&
                        name.find_first_of(std::string_view("/\\\0", 3)) == std::string::npos;
  require(is_valid,
          "{:?} cannot be used as a file or directory name: it is empty, starts with a dot, or contains a "
          "slash, a backslash or NUL",
          name);
  return name;
}

void check_paths_differ(const fs::path& input, const fs::path& output) {
  std::error_code ignored_error;
  require(!fs::equivalent(input, output, ignored_error),
          "the output {} would overwrite or mix with the input {}; choose another `output`", output.string(),
          input.string());
}

void swap_directory(const fs::path& source, const fs::path& target) {
  if (!fs::exists(target)) return check_write(rename(source.c_str(), target.c_str()) == 0, target);
  if (renameat2(AT_FDCWD, source.c_str(), AT_FDCWD, target.c_str(), RENAME_EXCHANGE) == 0) return;
  // Network file systems have no atomic exchange. A crash between the renames leaves the old directory at
  // `backup`.
  const std::string backup = fmt::format("{}.old-{:08x}", target.string(), std::random_device()());
  check_write(rename(target.c_str(), backup.c_str()) == 0, target);
  if (rename(source.c_str(), target.c_str()) != 0) {
    const int error_number = errno;
    rename(backup.c_str(), target.c_str());
    fail(ErrorCode::system, "cannot write {}: {}", target.string(),
         std::generic_category().message(error_number));
  }
  check_write(rename(backup.c_str(), source.c_str()) == 0, target);
}

ScratchDirectory::ScratchDirectory(const fs::path& parent_directory) {
  fs::create_directories(parent_directory);
  std::string path_template = (parent_directory / ".nnunet-XXXXXX").string();
  check_write(mkdtemp(path_template.data()) != nullptr, parent_directory);
  path_ = path_template;
}

ScratchDirectory::~ScratchDirectory() {
  std::error_code ignored_error;
  fs::remove_all(path_, ignored_error);
}

}  // namespace nnunet
