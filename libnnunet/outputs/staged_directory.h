// An output directory that is rebuilt in a sibling staging directory and then swapped with its old version.
#pragma once

#include "outputs/output_directory.h"

namespace nnunet {

// The old version is unchanged until `commit`. Its files that the producer does not own, such as a user's
// notes, are preserved in the new version; replacing one of those is subject to the OutputPolicy.
class StagedDirectory {
 public:
  StagedDirectory(const fs::path& target, OutputPolicy policy);
  StagedDirectory(const StagedDirectory&) = delete;
  StagedDirectory& operator=(const StagedDirectory&) = delete;
  ~StagedDirectory();

  // Depends only on `target`, so that several ranks can fill one staging directory.
  static fs::path get_staging_path(const fs::path& target);

  const fs::path& get_staging_directory() const { return staging_directory_; }
  OutputRecord& get_old_record() { return replacement_check_.get_record(); }
  void check_writable(std::span<const std::string> files) const {
    replacement_check_.check_replaceable(files);
  }

  void commit();

 private:
  fs::path target_directory_, staging_directory_;
  DirectoryLock lock_;
  ReplacementCheck replacement_check_;
};

// Fills a staging directory with `write_files`, and renames it to `directory`, which must be missing or
// empty.
void write_new_directory(const fs::path& directory, const FileWriter& write_files);

}  // namespace nnunet
