// The hidden record of which command wrote each file in a directory, and with what content.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <span>

#include "platform/files.h"

namespace nnunet {

struct OutputEntry {
  std::string file;      // relative to the directory
  std::string sha256;    // of the content that was written
  std::string producer;  // the command, such as "predict"
  std::string item;      // files of one item, such as a case, are replaced together
  std::string source;    // identifies all that the content was computed from; may be empty
};

// An entry is appended before its file is moved into place, and counts only while the file has the recorded
// content. So the record stays true after a crash, a manual edit or a write by another program. Each user on
// each host appends to a separate file. All methods are thread-safe.
class OutputRecord {
 public:
  explicit OutputRecord(fs::path directory);

  static bool is_record_file(const fs::path& file);

  // The newest entry that matches the file's present content.
  std::optional<OutputEntry> find_entry(const std::string& file) const;

  // The newest entry, whether or not it matches. This does not read the file.
  std::optional<OutputEntry> find_last_entry(const std::string& file) const;
  bool has_history(const std::string& file) const { return find_last_entry(file).has_value(); }

  // The files that have any entry for the item.
  std::vector<std::string> list_files(const std::string& producer, const std::string& item) const;

  // Adds `entry` with the file's current hash. For files listed by a legacy record without hashes, which was
  // written at `record_time`. Skips files that are missing, already recorded, or modified after that time.
  void import_legacy_entry(OutputEntry entry,
                           fs::file_time_type record_time = fs::file_time_type::clock::now());

  void append(std::span<const OutputEntry> entries);

  // Drops the entries that no longer match. No other process may be appending.
  void compact();

 private:
  void insert_entry(const OutputEntry& entry);
  std::string get_content_hash(const std::string& file) const;

  fs::path directory_;
  std::vector<fs::path> record_files_;
  std::map<std::string, std::vector<OutputEntry>> entries_by_file_;
  std::map<std::pair<std::string, std::string>, std::set<std::string>> files_by_item_;
  std::string unsaved_lines_;
  mutable std::map<std::string, std::pair<std::string, std::string>> hash_cache_;  // inode state, SHA-256
  mutable std::mutex mutex_;
};

}  // namespace nnunet
