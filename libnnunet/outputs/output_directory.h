// Protected output directories and files, which commands use for every user-supplied output path. A command
// replaces only files that the record (outputs/output_record.h) attributes to it, and never its inputs.
#pragma once

#include <functional>
#include <set>

#include "outputs/output_record.h"
#include "platform/directory_lock.h"
#include "runtime/context.h"

namespace nnunet {

struct OutputPolicy {
  std::string producer;          // the command's name in the record, such as "predict"
  bool overwrite = false;        // also replace files that the producer did not write, or that were edited
  std::vector<fs::path> inputs;  // never replaced; compared by inode
  // Appended to the error message when a file may not be replaced.
  std::string error_hint = "choose another output, or pass `overwrite` to replace it";
};

// Decides whether existing files may be replaced.
class ReplacementCheck {
 public:
  ReplacementCheck(fs::path directory, OutputPolicy policy);

  const OutputPolicy& get_policy() const { return policy_; }
  const OutputRecord& get_record() const { return record_; }
  OutputRecord& get_record() { return record_; }

  // Whether the producer wrote the file, it is unchanged since, and it is not an input.
  bool owns_file(const std::string& file) const;
  bool is_input(const std::string& file) const;

  // Throws one error that lists each of `files` that cannot be written.
  void check_replaceable(std::span<const std::string> files) const;

 private:
  std::string find_problem(const std::string& file) const;

  fs::path directory_;
  OutputPolicy policy_;
  std::set<std::pair<std::uint64_t, std::uint64_t>> input_inodes_;
  OutputRecord record_;
};

// A locked directory whose files are replaced item by item. File names are relative to it. Different items
// may be written from different threads.
class OutputDirectory {
 public:
  using FilePredicate = std::function<bool(const std::string& file)>;

  OutputDirectory(const fs::path& directory, OutputPolicy policy, const LockScope& scope = {});

  // The lock scope for a command that writes only `file` and its sidecar files, so that other commands can
  // write to the same directory.
  static LockScope get_file_scope(const fs::path& file);

  const fs::path& get_path() const { return directory_; }
  const OutputRecord& get_record() const { return replacement_check_.get_record(); }
  OutputRecord& get_record() { return replacement_check_.get_record(); }
  bool owns_file(const std::string& file) const { return replacement_check_.owns_file(file); }
  bool is_input(const std::string& file) const { return replacement_check_.is_input(file); }

  // Call this before expensive work. `commit` checks again.
  void check_writable(std::span<const std::string> files) const {
    replacement_check_.check_replaceable(files);
  }

  // Moves all files under `staging_directory`, a ScratchDirectory inside this directory, to their targets as
  // the new version of `item`, and removes its stale files. An existing file with identical content is never
  // an error.
  void commit(const std::string& item, const fs::path& staging_directory, const std::string& source = "",
              const FilePredicate& is_kept = {});

  // Calls `write_files` on a new staging directory, and commits that.
  void write(const std::string& item, const std::function<void(const fs::path&)>& write_files,
             const std::string& source = "");

  // Removes the item's files that the producer owns, except those that were computed from a non-empty
  // `source` and those for which `is_kept` is true.
  void remove_stale_files(const std::string& item, const std::string& source = "",
                          const FilePredicate& is_kept = {});

 private:
  fs::path directory_;
  DirectoryLock lock_;
  ReplacementCheck replacement_check_;
};

// A single output file. The constructor locks it and checks that it can be written.
class OutputFile {
 public:
  OutputFile(const fs::path& file, OutputPolicy policy);

  // `write_contents` gets a staging path with the file's name. Any sidecar files are committed too.
  void write(const std::function<void(const fs::path&)>& write_contents);

  // Checks sidecar files, whose names are relative to the file's directory.
  void check_writable(std::span<const std::string> files) const { directory_.check_writable(files); }

 private:
  std::string name_;
  OutputDirectory directory_;
};

// Writes files into the staging directory that is its argument.
using FileWriter = std::function<void(const fs::path&)>;

// Writes each item in parallel, with the limits and the error handling of for_each_case. `read_item` opens an
// item's inputs and returns its writer. If it throws, the item's earlier files are removed, since they could
// be mistaken for results of this run. They are kept if the writer throws.
void write_items(const Context& context, const std::string& task_name, OutputDirectory& output,
                 std::span<const std::string> items, Index bytes_per_item,
                 const std::function<FileWriter(Index)>& read_item);

// The directory that holds `file`: "." for a bare name.
fs::path get_parent_directory(const fs::path& file);

// Throws if `directory` does not exist and has a file extension, such as "mesh.stl", unless it ends in "/".
void check_directory_name(const fs::path& directory);

// Throws if `file` has an extension other than `extension`. A name without an extension is accepted.
void check_file_extension(const fs::path& file, std::string_view extension);

// The sorted paths of all files under `directory`, relative to it, hidden ones included.
std::vector<std::string> list_files_recursively(const fs::path& directory);

}  // namespace nnunet
