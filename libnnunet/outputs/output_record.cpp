#include "outputs/output_record.h"

#include <algorithm>
#include <fstream>
#include <ranges>

#include "base/text.h"
#include "formats/hash.h"
#include "formats/json.h"
#include "platform/system.h"

namespace nnunet {
namespace {

constexpr std::string_view kRecordPrefix = ".nnunet-outputs.";

// Copying a directory gives its files new modification times in an arbitrary order.
constexpr std::chrono::seconds kImportTimeTolerance{60};

std::string get_local_record_name() {
  return fmt::format("{}{}", kRecordPrefix,
                     compute_digest(fmt::format("{}@{}", get_user_id(), get_host_name())));
}

// File names need not be UTF-8, so each byte is stored as the code point of the same value.
std::string encode_bytes(const std::string& bytes) {
  std::string text;
  for (const unsigned char byte : bytes) {
    if (byte >= 0x80) text += static_cast<char>(0xC0 | byte >> 6);
    text += static_cast<char>(byte >= 0x80 ? byte & 0xBF : byte);
  }
  return text;
}

std::string decode_bytes(const std::string& text) {
  std::string bytes;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto lead_byte = static_cast<unsigned char>(text[i]);
    bytes += static_cast<char>(lead_byte >= 0x80 ? lead_byte << 6 | (text[++i] & 0x3F) : lead_byte);
  }
  return bytes;
}

// The leading newline terminates any line that a crash has truncated.
std::string format_line(const OutputEntry& entry) {
  return "\n" + Json::array({encode_bytes(entry.file), entry.sha256, entry.producer, encode_bytes(entry.item),
                             entry.source})
                    .dump();
}

std::optional<OutputEntry> parse_line(const std::string& line) {
  const Json fields = Json::parse(line, nullptr, /*allow_exceptions=*/false);
  if (!fields.is_array() || fields.size() < 5 || !std::ranges::all_of(fields, &Json::is_string))
    return std::nullopt;
  return OutputEntry{decode_bytes(fields[0]), fields[1], fields[2], decode_bytes(fields[3]), fields[4]};
}

bool is_inside_directory(const fs::path& file) {
  return file.is_relative() && !std::ranges::contains(file, fs::path(".."));
}

}  // namespace

OutputRecord::OutputRecord(fs::path directory) : directory_(std::move(directory)) {
  std::error_code ignored_error;
  for (const fs::path& file : fs::directory_iterator(directory_, ignored_error)) {
    if (is_record_file(file)) record_files_.push_back(file);
  }
  // Oldest first, so that the last entry of a file is the newest.
  std::map<fs::path, fs::file_time_type> modification_times;
  for (const fs::path& file : record_files_)
    modification_times[file] = fs::last_write_time(file, ignored_error);
  std::ranges::sort(record_files_, {}, [&](const fs::path& file) { return modification_times[file]; });
  for (const fs::path& file : record_files_) {
    std::ifstream stream(file);
    for (std::string line; std::getline(stream, line);) {
      if (const auto entry = parse_line(line); entry && is_inside_directory(entry->file))
        insert_entry(*entry);
    }
  }
}

bool OutputRecord::is_record_file(const fs::path& file) {
  return file.filename().string().starts_with(kRecordPrefix);
}

void OutputRecord::insert_entry(const OutputEntry& entry) {
  entries_by_file_[entry.file].push_back(entry);
  files_by_item_[{entry.producer, entry.item}].insert(entry.file);
}

// Returns "" unless `file` is a regular file. The hash is cached until its inode, size or ctime changes.
std::string OutputRecord::get_content_hash(const std::string& file) const {
  const std::string signature = get_file_signature(directory_ / file);
  if (signature.empty()) return "";
  {
    const std::scoped_lock lock(mutex_);
    if (const auto& [cached_signature, hash] = hash_cache_[file]; cached_signature == signature) return hash;
  }
  std::string hash = compute_file_sha256(directory_ / file);
  const std::scoped_lock lock(mutex_);
  hash_cache_[file] = {signature, hash};
  return hash;
}

std::optional<OutputEntry> OutputRecord::find_last_entry(const std::string& file) const {
  const std::scoped_lock lock(mutex_);
  const auto entries = entries_by_file_.find(file);
  if (entries == entries_by_file_.end()) return std::nullopt;
  return entries->second.back();
}

std::optional<OutputEntry> OutputRecord::find_entry(const std::string& file) const {
  if (!has_history(file)) return std::nullopt;
  const std::string hash = get_content_hash(file);
  const std::scoped_lock lock(mutex_);
  for (const OutputEntry& entry : entries_by_file_.at(file) | std::views::reverse) {
    if (!hash.empty() && entry.sha256 == hash) return entry;
  }
  return std::nullopt;
}

std::vector<std::string> OutputRecord::list_files(const std::string& producer,
                                                  const std::string& item) const {
  const std::scoped_lock lock(mutex_);
  const auto files = files_by_item_.find({producer, item});
  if (files == files_by_item_.end()) return {};
  return {files->second.begin(), files->second.end()};
}

void OutputRecord::import_legacy_entry(OutputEntry entry, fs::file_time_type record_time) {
  if (!is_inside_directory(entry.file) || find_entry(entry.file)) return;
  std::error_code ignored_error;
  if (fs::last_write_time(directory_ / entry.file, ignored_error) > record_time + kImportTimeTolerance)
    return;
  entry.sha256 = get_content_hash(entry.file);
  if (entry.sha256.empty()) return;
  const std::scoped_lock lock(mutex_);
  insert_entry(entry);
  unsaved_lines_ += format_line(entry);
}

void OutputRecord::append(std::span<const OutputEntry> entries) {
  const std::scoped_lock lock(mutex_);
  std::string lines = unsaved_lines_;
  for (const OutputEntry& entry : entries) lines += format_line(entry);
  if (lines.empty()) return;
  // Unbuffered, so that the lines are one write and do not interleave with another process's.
  std::ofstream stream;
  stream.rdbuf()->pubsetbuf(nullptr, 0);
  stream.open(directory_ / get_local_record_name(), std::ios::app | std::ios::binary);
  stream.write(lines.data(), std::ssize(lines));
  stream.close();
  check_write(stream.good(), directory_);
  unsaved_lines_.clear();
  for (const OutputEntry& entry : entries) insert_entry(entry);
}

void OutputRecord::compact() {
  std::string lines;
  bool has_stale_entries = false;
  for (const auto& [file, entries] : entries_by_file_) {
    std::error_code ignored_error;
    // A file with one entry needs no hashing. If it was edited, the entry is kept so that errors can say so.
    const bool is_unambiguous = entries.size() == 1 && fs::exists(directory_ / file, ignored_error);
    has_stale_entries |= !is_unambiguous;
    if (is_unambiguous || fs::exists(directory_ / file, ignored_error))
      lines += format_line(is_unambiguous ? entries.back() : find_entry(file).value_or(entries.back()));
  }
  if (!has_stale_entries) return;
  const fs::path local_record_path = directory_ / get_local_record_name();
  write_file(local_record_path, lines);
  unsaved_lines_.clear();
  for (const fs::path& file : record_files_) {
    std::error_code ignored_error;
    if (file != local_record_path) fs::remove(file, ignored_error);
  }
}

}  // namespace nnunet
