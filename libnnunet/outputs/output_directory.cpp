#include "outputs/output_directory.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "formats/hash.h"
#include "runtime/parallel.h"

namespace nnunet {
namespace {

// NAME_MAX, less the prefix of AtomicFile's temporary name.
constexpr std::size_t kMaxNameLength = 245;

bool has_content(const fs::path& file, const fs::path& staged_file, const std::string& sha256) {
  return fs::is_regular_file(file) && fs::file_size(file) == fs::file_size(staged_file) &&
         compute_file_sha256(file) == sha256;
}

}  // namespace

ReplacementCheck::ReplacementCheck(fs::path directory, OutputPolicy policy)
    : directory_(std::move(directory)), policy_(std::move(policy)), record_(directory_) {
  for (const fs::path& input : policy_.inputs) {
    if (const auto inode = get_inode(input)) input_inodes_.insert(*inode);
  }
}

bool ReplacementCheck::is_input(const std::string& file) const {
  const auto inode = get_inode(directory_ / file);
  return inode && input_inodes_.contains(*inode);
}

bool ReplacementCheck::owns_file(const std::string& file) const {
  const std::optional<OutputEntry> entry = record_.find_entry(file);
  return entry && entry->producer == policy_.producer && !is_input(file);
}

std::string ReplacementCheck::find_problem(const std::string& file) const {
  for (const fs::path& component : fs::path(file)) {
    if (component.native().size() > kMaxNameLength)
      return fmt::format("has a name of {} bytes; the limit is {}", component.native().size(),
                         kMaxNameLength);
  }
  const fs::path path = directory_ / file;
  if (fs::exists(fs::symlink_status(path.parent_path())) && !fs::is_directory(path.parent_path()))
    return fmt::format("cannot be created, because {} is not a directory", path.parent_path().string());
  const fs::file_status status = fs::symlink_status(path);
  if (!fs::exists(status)) return "";
  if (is_input(file)) return "is an input of this command; choose another output";
  if (!fs::is_regular_file(status) && !fs::is_symlink(status))
    return "exists and is not a regular file; choose another output";
  if (policy_.overwrite || owns_file(file)) return "";
  const bool was_edited = record_.has_history(file) && !record_.find_entry(file);
  return fmt::format("{}; {}",
                     was_edited ? "was modified after it was written" : "was not written by this command",
                     policy_.error_hint);
}

void ReplacementCheck::check_replaceable(std::span<const std::string> files) const {
  std::vector<std::string> problems;
  for (const std::string& file : files) {
    if (const std::string problem = find_problem(file); !problem.empty())
      problems.push_back(fmt::format("{} {}", (directory_ / file).string(), problem));
  }
  if (problems.size() == 1) fail("{}", problems[0]);
  fail_if_any(problems, fmt::format("{} output files cannot be written", problems.size()));
}

OutputDirectory::OutputDirectory(const fs::path& directory, OutputPolicy policy, const LockScope& scope)
    : directory_(directory),
      lock_(directory, "another process is writing to this output; wait for it, or choose another", scope),
      replacement_check_(directory, std::move(policy)) {
  if (scope.group.empty() && scope.resource.empty()) get_record().compact();
}

LockScope OutputDirectory::get_file_scope(const fs::path& file) {
  return {.group = "single files", .slot = file.filename().string()};
}

void OutputDirectory::commit(const std::string& item, const fs::path& staging_directory,
                             const std::string& source, const FilePredicate& is_kept) {
  std::vector<std::string> staged_files = list_files_recursively(staging_directory);
  std::erase_if(staged_files, OutputRecord::is_record_file);
  const OutputPolicy& policy = replacement_check_.get_policy();
  std::vector<OutputEntry> entries;
  std::vector<std::string> files;
  for (const std::string& file : staged_files) {
    const std::string sha256 = compute_file_sha256(staging_directory / file);
    const bool is_unowned = !policy.overwrite && !is_input(file) && !owns_file(file);
    if (is_unowned && has_content(directory_ / file, staging_directory / file, sha256)) continue;
    entries.push_back({file, sha256, policy.producer, item, source});
    files.push_back(file);
  }
  check_writable(files);
  get_record().append(entries);
  remove_stale_files(item, source, [&](const std::string& file) {
    return std::ranges::binary_search(staged_files, file) || (is_kept && is_kept(file));
  });
  for (const std::string& file : files) {
    const fs::path target = directory_ / file;
    fs::create_directories(target.parent_path());
    check_write(rename((staging_directory / file).c_str(), target.c_str()) == 0, target);
  }
}

void OutputDirectory::write(const std::string& item, const std::function<void(const fs::path&)>& write_files,
                            const std::string& source) {
  const ScratchDirectory staging_directory(directory_);
  write_files(staging_directory.get_path());
  commit(item, staging_directory.get_path(), source);
}

void OutputDirectory::remove_stale_files(const std::string& item, const std::string& source,
                                         const FilePredicate& is_kept) {
  for (const std::string& file : get_record().list_files(replacement_check_.get_policy().producer, item)) {
    if ((is_kept && is_kept(file)) || !owns_file(file)) continue;
    const std::optional<OutputEntry> entry = get_record().find_entry(file);
    if (!entry || entry->item != item || (!source.empty() && entry->source == source)) continue;
    fs::remove(directory_ / file);
    const fs::path parent_directory = (directory_ / file).parent_path();
    std::error_code ignored_error;
    if (fs::path(file).has_parent_path() && !fs::is_symlink(parent_directory))
      fs::remove(parent_directory, ignored_error);  // fails unless it is empty
  }
}

OutputFile::OutputFile(const fs::path& file, OutputPolicy policy)
    : name_(file.filename().string()),
      directory_(get_parent_directory(file), std::move(policy), OutputDirectory::get_file_scope(file)) {
  require(!name_.empty(), "the output {} names a directory; expected a file name", file.string());
  directory_.check_writable({&name_, 1});
}

void OutputFile::write(const std::function<void(const fs::path&)>& write_contents) {
  directory_.write(name_,
                   [&](const fs::path& staging_directory) { write_contents(staging_directory / name_); });
}

void write_items(const Context& context, const std::string& task_name, OutputDirectory& output,
                 std::span<const std::string> items, Index bytes_per_item,
                 const std::function<FileWriter(Index)>& read_item) {
  for_each_case(context, task_name, items, bytes_per_item, [&](Index i) {
    FileWriter write_files;
    try {
      write_files = read_item(i);
    } catch (const Error&) {
      output.remove_stale_files(items[i]);
      throw;
    }
    output.write(items[i], write_files);
  });
}

fs::path get_parent_directory(const fs::path& file) {
  return file.has_parent_path() ? file.parent_path() : ".";
}

void check_directory_name(const fs::path& directory) {
  if (fs::is_directory(directory)) return;
  require(!fs::exists(directory), "the output {} exists and is not a directory", directory.string());
  // The suffixes of names such as "run_v1.2" and "step_0.5_mirrored" do not count as file extensions.
  const std::string extension = directory.extension().string();
  const auto is_letter = [](unsigned char character) { return std::isalpha(character) != 0; };
  const auto is_alphanumeric = [](unsigned char character) { return std::isalnum(character) != 0; };
  require(extension.size() > 11 || std::ranges::none_of(extension, is_letter) ||
              !std::ranges::all_of(extension.substr(1), is_alphanumeric),
          "the output {0} has the file extension {1}, which is not supported here; to create a directory of "
          "that name, write {0}/",
          directory.string(), extension);
}

void check_file_extension(const fs::path& file, std::string_view extension) {
  require(!file.has_extension() || to_lower_case(file.extension().string()) == extension,
          "the output {} has the file extension {}; expected {}", file.string(), file.extension().string(),
          extension);
}

std::vector<std::string> list_files_recursively(const fs::path& directory) {
  std::vector<std::string> files;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(directory)) {
    if (!fs::is_directory(entry.symlink_status()))
      files.push_back(entry.path().lexically_relative(directory));
  }
  std::ranges::sort(files);
  return files;
}

}  // namespace nnunet
