#include "outputs/staged_directory.h"

#include <algorithm>

#include "base/error.h"
#include "formats/hash.h"
#include "runtime/parallel.h"

namespace nnunet {
namespace {

// Follows symlinks, so that the directory is swapped and not a link to it.
fs::path resolve_directory(const fs::path& directory) {
  return (fs::weakly_canonical(fs::absolute(directory)) / "").parent_path();
}

void link_or_copy(const fs::path& source, const fs::path& target) {
  fs::create_directories(target.parent_path());
  std::error_code error;
  fs::create_hard_link(source, target, error);
  if (error) fs::copy(source, target, fs::copy_options::copy_symlinks);
}

}  // namespace

StagedDirectory::StagedDirectory(const fs::path& target, OutputPolicy policy)
    : target_directory_(resolve_directory(target)),
      staging_directory_(get_staging_path(target)),
      lock_(target_directory_.parent_path(),
            fmt::format("another process is writing {}", target_directory_.filename().string()),
            {.resource = target_directory_.filename()}),
      replacement_check_(target_directory_, std::move(policy)) {
  require(!fs::exists(target_directory_) || fs::is_directory(target_directory_),
          "{} exists and is not a directory", target.string());
  fs::remove_all(staging_directory_);  // left by a process that was killed
  fs::create_directory(staging_directory_);
}

StagedDirectory::~StagedDirectory() {
  std::error_code ignored_error;
  fs::remove_all(staging_directory_, ignored_error);
}

fs::path StagedDirectory::get_staging_path(const fs::path& target) {
  const fs::path resolved_target = resolve_directory(target);
  return resolved_target.parent_path() / (".nnunet-staging." + resolved_target.filename().string());
}

void StagedDirectory::commit() {
  const std::vector<std::string> new_files = list_files_recursively(staging_directory_);
  check_writable(new_files);
  std::vector<OutputEntry> entries(new_files.size());
  parallel_for(std::ssize(new_files), [&](Index i) {
    entries[i] = {.file = new_files[i],
                  .sha256 = compute_file_sha256(staging_directory_ / new_files[i]),
                  .producer = replacement_check_.get_policy().producer};
  });
  for (const std::string& file : fs::exists(target_directory_) ? list_files_recursively(target_directory_)
                                                               : std::vector<std::string>()) {
    const bool is_old_record = OutputRecord::is_record_file(file) && !fs::path(file).has_parent_path();
    if (is_old_record || std::ranges::binary_search(new_files, file) || replacement_check_.owns_file(file))
      continue;
    link_or_copy(target_directory_ / file, staging_directory_ / file);
    if (const auto entry = get_old_record().find_entry(file)) entries.push_back(*entry);
  }
  OutputRecord(staging_directory_).append(entries);
  swap_directory(staging_directory_, target_directory_);
}

void write_new_directory(const fs::path& directory, const FileWriter& write_files) {
  require(!fs::exists(directory) || (fs::is_directory(directory) && fs::is_empty(directory)),
          "{} exists and is not an empty directory", directory.string());
  const fs::path target = fs::weakly_canonical(fs::absolute(directory) / ".").parent_path();
  const ScratchDirectory scratch_directory(target.parent_path());
  write_files(scratch_directory.get_path() / "staged");
  fs::rename(scratch_directory.get_path() / "staged", target);
}

}  // namespace nnunet
