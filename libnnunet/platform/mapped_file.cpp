#include "platform/mapped_file.h"

#include <absl/cleanup/cleanup.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"

namespace nnunet {

MappedFile::MappedFile(const fs::path& file) {
  const int descriptor = open(file.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  require(descriptor >= 0, "cannot read {}: {}", file.string(), std::generic_category().message(errno));
  const absl::Cleanup close_file = [&] { close(descriptor); };
  struct stat status = {};
  require(fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode), "cannot read {}: not a regular file",
          file.string());
  if (status.st_size == 0) return;
  void* address = mmap(nullptr, status.st_size, PROT_READ, MAP_SHARED, descriptor, 0);
  require(address != MAP_FAILED, ErrorCode::system, "cannot map {}: {}", file.string(),
          std::generic_category().message(errno));
  mapping_ = {static_cast<char*>(address), static_cast<std::size_t>(status.st_size)};
}

MappedFile::MappedFile(const fs::path& file, Index size_bytes, const fs::path& reported_path) {
  // Allocate the disk space first, since writing to a mapped page on a full disk raises SIGBUS.
  const int descriptor = open(file.c_str(), O_RDWR | O_CLOEXEC);
  int error = descriptor < 0 ? errno : posix_fallocate(descriptor, 0, size_bytes);
  void* address =
      error == 0 ? mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0) : nullptr;
  if (address == MAP_FAILED) error = errno;
  if (descriptor >= 0) close(descriptor);
  require(error == 0, ErrorCode::system, "cannot write {}: {}", reported_path.string(),
          std::generic_category().message(error));
  mapping_ = {static_cast<char*>(address), static_cast<std::size_t>(size_bytes)};
}

MappedFile::~MappedFile() { munmap(mapping_.data(), mapping_.size()); }

void MappedFile::release_pages(std::string_view range) const {
  const Index begin = range.begin() - get_bytes().begin(), page_offset = begin % getpagesize();
  madvise(mapping_.data() + begin - page_offset, range.size() + page_offset, MADV_DONTNEED);
}

}  // namespace nnunet
