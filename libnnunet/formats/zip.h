// Zip archives, the container of .pth and .npz files and of exported models.
#pragma once

#include <memory>

#include <fstream>
#include <map>
#include <span>
#include "platform/files.h"

struct zip;
struct zip_file;
struct zip_source;

namespace nnunet {

class ZipReader {
 public:
  explicit ZipReader(const fs::path& file);

  std::vector<std::string> list_entry_names() const;
  Index get_entry_bytes(const std::string& name) const;  // uncompressed, in bytes
  Bytes read(const std::string& name) const;
  void extract_entry(const std::string& name, const fs::path& file) const;  // in constant memory

  // Reads one entry in chunks. Its CRC-32 is verified once all of it has been read.
  class Entry {
   public:
    Entry(const ZipReader& archive, const std::string& name);
    Index size() const { return size_bytes_; }

    // Unless `can_seek`, reads must be sequential.
    void read(Index offset, std::span<char> destination);
    bool can_seek() const { return data_offset_ > 0; }

   private:
    struct ReadRange {
      Index begin;
      std::uint32_t checksum;
    };
    void read_directly(Index offset, std::span<char> destination);

    std::shared_ptr<zip> archive_;
    std::string name_;
    Index size_bytes_, consumed_bytes_ = 0;
    std::shared_ptr<zip_file> file_;
    // If the archive has one uncompressed entry, it is read through this stream, which is three times as fast
    // as libzip.
    std::ifstream stream_;
    Index data_offset_ = 0;
    std::uint32_t expected_checksum_ = 0;
    std::map<Index, ReadRange> read_ranges_;  // the byte ranges read so far, keyed by end offset
  };

 private:
  friend class ZipWriter;

  std::shared_ptr<zip> archive_;
  fs::path path_;
  Index file_bytes_;
};

// Writes atomically: `file` is created or replaced only by `commit`.
class ZipWriter {
 public:
  ZipWriter(const fs::path& file, bool should_compress);
  ZipWriter(const ZipWriter&) = delete;
  ZipWriter& operator=(const ZipWriter&) = delete;
  ~ZipWriter();

  // Adds an entry that is the concatenation of `parts`, which must stay valid until `commit`.
  void add_buffers(const std::string& name, const std::vector<std::string_view>& parts);
  void add_file(const std::string& name, const fs::path& file);
  void add_file_range(const std::string& name, const fs::path& file, Index offset, Index size_bytes);
  // `source` must stay alive until `commit`.
  void copy_entry(const std::string& name, const ZipReader& source, const std::string& source_name);
  void commit();

 private:
  Index add_source(const std::string& name, zip_source* source);
  void clear_timestamp(Index index);

  fs::path target_path_;
  AtomicFile file_;
  bool should_compress_;
  zip* archive_;
};

}  // namespace nnunet
