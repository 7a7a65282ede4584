#include "formats/zip.h"

#include <libdeflate.h>
#include <zip.h>
#include <zlib.h>
#include <array>

#include "base/error.h"

namespace nnunet {
namespace {

constexpr Index kMaxEntryBytes = Index{1} << 36;

zip* open_archive(const fs::path& file, int flags) {
  int error_code = 0;
  zip* archive = zip_open(file.c_str(), flags, &error_code);
  if (archive != nullptr) return archive;
  zip_error_t error;
  zip_error_init_with_code(&error, error_code);
  const std::string reason = zip_error_strerror(&error);
  zip_error_fini(&error);
  fail("cannot be opened as a zip container: {}", reason);
}

}  // namespace

ZipReader::ZipReader(const fs::path& file)
    : archive_(open_archive(file, ZIP_RDONLY), zip_discard),
      path_(file),
      file_bytes_(static_cast<Index>(fs::file_size(file))) {}

std::vector<std::string> ZipReader::list_entry_names() const {
  std::vector<std::string> names;
  for (Index i = 0; i < zip_get_num_entries(archive_.get(), 0); ++i) {
    const char* name = zip_get_name(archive_.get(), i, 0);
    require(name != nullptr, "{}", zip_strerror(archive_.get()));
    names.emplace_back(name);
  }
  return names;
}

Index ZipReader::get_entry_bytes(const std::string& name) const {
  zip_stat_t entry;
  require(zip_stat(archive_.get(), name.c_str(), 0, &entry) == 0, "the zip archive has no entry {:?}", name);
  // Deflate's maximum compression ratio is 1032.
  const Index max_bytes =
      std::min(kMaxEntryBytes, file_bytes_ * (entry.comp_method == ZIP_CM_STORE ? 1 : 1032));
  require(entry.size <= static_cast<zip_uint64_t>(max_bytes), ErrorCode::limit_exceeded,
          "the zip entry {:?} declares {} bytes, past the limit of {}", name, entry.size, max_bytes);
  return static_cast<Index>(entry.size);
}

Bytes ZipReader::read(const std::string& name) const {
  Entry entry(*this, name);
  Bytes bytes(entry.size());
  entry.read(0, bytes);
  return bytes;
}

void ZipReader::extract_entry(const std::string& name, const fs::path& file) const {
  Entry entry(*this, name);
  AtomicFile output(file);
  Bytes chunk;
  for (Index offset = 0; offset < entry.size(); offset += std::ssize(chunk)) {
    chunk.resize(std::min(Index{1} << 20, entry.size() - offset));
    entry.read(offset, chunk);
    output.append(as_string_view(chunk));
  }
  output.commit();
}

ZipReader::Entry::Entry(const ZipReader& archive, const std::string& name)
    : archive_(archive.archive_), name_(name), size_bytes_(archive.get_entry_bytes(name)) {
  zip_file* file = zip_fopen(archive_.get(), name.c_str(), 0);
  if (file == nullptr) fail("{:?}: {}", name, zip_strerror(archive_.get()));
  file_ = {file, zip_fclose};
  zip_stat_t entry;
  zip_stat(archive_.get(), name.c_str(), 0, &entry);
  if (entry.comp_method != ZIP_CM_STORE || zip_get_num_entries(archive_.get(), 0) > 1) return;
  stream_.open(archive.path_, std::ios::binary);
  std::string header(30, ' ');  // the local file header; ends with the lengths of the name and extra field
  const auto read_uint16 = [&](int offset) {
    return static_cast<unsigned char>(header[offset]) + 256 * static_cast<unsigned char>(header[offset + 1]);
  };
  if (stream_.read(header.data(), std::ssize(header)) && header.starts_with("PK\3\4"))
    data_offset_ = std::ssize(header) + read_uint16(26) + read_uint16(28);
  expected_checksum_ = entry.crc;
}

void ZipReader::Entry::read(Index offset, std::span<char> destination) {
  require(offset + std::ssize(destination) <= size_bytes_,
          "the zip entry {:?} is cut short: cannot read {} bytes at offset {} of {}", name_,
          destination.size(), offset, size_bytes_);
  require(can_seek() || offset == consumed_bytes_,
          "the zip entry {:?} must be read sequentially: the offset is {}; expected {}", name_, offset,
          consumed_bytes_);
  consumed_bytes_ += std::ssize(destination);
  if (can_seek()) return read_directly(offset, destination);
  // libzip verifies the checksum only on a read past the end of the entry.
  char overflow_byte = 0;
  const bool is_read_complete =
      zip_fread(file_.get(), destination.data(), destination.size()) == std::ssize(destination) &&
      (consumed_bytes_ < size_bytes_ || zip_fread(file_.get(), &overflow_byte, 1) == 0);
  if (!is_read_complete) fail("the zip entry {:?} is damaged: {}", name_, zip_file_strerror(file_.get()));
}

void ZipReader::Entry::read_directly(Index offset, std::span<char> destination) {
  require(stream_.seekg(data_offset_ + offset).read(destination.data(), std::ssize(destination)).good(),
          "the zip entry {:?} is damaged: the archive is cut short", name_);
  const auto preceding_range = read_ranges_.extract(offset);
  ReadRange& range = read_ranges_[offset + std::ssize(destination)] =
      preceding_range ? preceding_range.mapped() : ReadRange{offset, 0};
  range.checksum = libdeflate_crc32(range.checksum, destination.data(), destination.size());
  if (consumed_bytes_ < size_bytes_) return;
  uLong checksum = 0;
  for (const auto& [end, read_range] : read_ranges_)
    checksum = crc32_combine(checksum, read_range.checksum, end - read_range.begin);
  require(checksum == expected_checksum_,
          "the zip entry {:?} is damaged: its CRC-32 is {:08x}; expected {:08x}", name_, checksum,
          expected_checksum_);
}

ZipWriter::ZipWriter(const fs::path& file, bool should_compress)
    : target_path_(file),
      file_(file),
      should_compress_(should_compress),
      archive_(open_archive(file_.get_temporary_path(), ZIP_TRUNCATE)) {}

ZipWriter::~ZipWriter() {
  if (archive_ != nullptr) zip_discard(archive_);
}

void ZipWriter::add_buffers(const std::string& name, const std::vector<std::string_view>& parts) {
  std::vector<zip_buffer_fragment_t> fragments;
  fragments.reserve(parts.size());
  for (const auto part : parts) {
    fragments.push_back({reinterpret_cast<zip_uint8_t*>(const_cast<char*>(part.data())), part.size()});
  }
  clear_timestamp(
      add_source(name, zip_source_buffer_fragment(archive_, fragments.data(), fragments.size(), 0)));
}

void ZipWriter::add_file(const std::string& name, const fs::path& file) {
  add_source(name, zip_source_file(archive_, file.c_str(), 0, ZIP_LENGTH_TO_END));
}

void ZipWriter::add_file_range(const std::string& name, const fs::path& file, Index offset,
                               Index size_bytes) {
  if (size_bytes == 0) return add_buffers(name, {""});  // to libzip, a length of 0 means the rest of the file
  clear_timestamp(add_source(name, zip_source_file(archive_, file.c_str(), offset, size_bytes)));
}

void ZipWriter::copy_entry(const std::string& name, const ZipReader& source, const std::string& source_name) {
  const Index index = zip_name_locate(source.archive_.get(), source_name.c_str(), 0);
  require(index >= 0, "{} has no entry {:?}", source.path_.string(), source_name);
  clear_timestamp(
      add_source(name, zip_source_zip_file(archive_, source.archive_.get(), index, 0, 0, -1, nullptr)));
}

// Sets the entry's modification time to 1980-01-01, so that equal contents give identical archives.
void ZipWriter::clear_timestamp(Index index) { zip_file_set_dostime(archive_, index, 0, 1 << 5 | 1, 0); }

Index ZipWriter::add_source(const std::string& name, zip_source* source) {
  const Index index = source != nullptr ? zip_file_add(archive_, name.c_str(), source, ZIP_FL_ENC_UTF_8) : -1;
  if (index < 0) {
    zip_source_free(source);
    fail("cannot add {} to {}: {}", name, target_path_.string(), zip_strerror(archive_));
  }
  zip_set_file_compression(archive_, index, should_compress_ ? ZIP_CM_DEFLATE : ZIP_CM_STORE,
                           should_compress_ ? 1 : 0);
  return index;
}

void ZipWriter::commit() {
  if (zip_close(archive_) != 0)
    fail(ErrorCode::system, "cannot write {}: {}", target_path_.string(), zip_strerror(archive_));
  archive_ = nullptr;
  file_.flush_to_disk();
  file_.commit();
}

}  // namespace nnunet
