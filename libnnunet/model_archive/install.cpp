// Installs the models of a zip into a results directory.
#include <deque>

#include "evaluate/postprocess.h"
#include "formats/hash.h"
#include "model_archive/checkpoint_files.h"
#include "model_archive/model_archive.h"
#include "model_archive/redaction.h"
#include "model_archive/unpack.h"
#include "outputs/output_directory.h"

namespace nnunet {
namespace {

bool have_equal_contents(const fs::path& first_file, const fs::path& second_file) {
  return fs::file_size(first_file) == fs::file_size(second_file) &&
         compute_file_sha256(first_file) == compute_file_sha256(second_file);
}

// True if `unpacked_file` has the contents of `existing_file` or of its redacted, exported version.
bool is_equivalent_file(const fs::path& unpacked_file, const fs::path& existing_file,
                        const std::string& dataset) {
  if (!fs::is_regular_file(existing_file)) return false;
  if (have_equal_contents(unpacked_file, existing_file)) return true;
  const ScratchDirectory scratch_directory(unpacked_file.parent_path());
  const fs::path redacted_file = scratch_directory.get_path() / "redacted";
  try {
    return std::ranges::any_of(std::array{false, true}, [&](bool should_keep_case_names) {
      return (!should_keep_case_names || existing_file.filename() == "summary.json") &&
             write_redacted_copy(existing_file, redacted_file, dataset, should_keep_case_names) &&
             have_equal_contents(unpacked_file, redacted_file);
    });
  } catch (const Error&) {
    return false;  // a file that cannot be parsed was not exported
  }
}

// Returns whether `target` has to be written.
bool check_replacement(const fs::path& unpacked_file, const fs::path& target, const std::string& dataset,
                       bool overwrite) {
  require(overwrite || fs::exists(target) || !fs::exists(get_other_format_path(target)),
          "installing would supersede {}; pass `overwrite` to allow that",
          get_other_format_path(target).string());
  if (!fs::exists(fs::symlink_status(target))) return true;
  if (is_equivalent_file(unpacked_file, target, dataset)) return false;
  require(overwrite, "installing would replace {}; pass `overwrite` to allow that", target.string());
  return true;
}

// True if `file`, relative to a model directory, is an output of training and so belongs to one set of
// weights.
bool is_training_output(const fs::path& file) {
  const std::string name = *file.begin();
  return name.starts_with("fold_") || name.starts_with("crossval_results_") || name.starts_with(".nnunet-") ||
         std::ranges::contains(std::to_array<std::string_view>(
                                   {"plans.json", "dataset.json", "dataset_fingerprint.json",
                                    "predicted_next_stage", "report.html", kDefaultPostprocessingFile}),
                               name);
}

bool is_checkpoint(const fs::path& file) {
  return is_checkpoint_file(file) && file.native().starts_with("fold_");
}

// Renames, or copies across file systems.
void move_file(const fs::path& source, const fs::path& target) {
  fs::create_directories(target.parent_path());
  if (rename(source.c_str(), target.c_str()) == 0) return;
  AtomicFile atomic_file(target);
  fs::copy_file(source, atomic_file.get_temporary_path(), fs::copy_options::overwrite_existing);
  atomic_file.commit();
}

// The new version of one model directory, staged next to the existing one. Only `commit` replaces `target`.
class StagedModel {
 public:
  StagedModel(const fs::path& unpacked_directory, const fs::path& target, const fs::path& archive,
              bool overwrite)
      : target_(fs::weakly_canonical(fs::absolute(target))) {
    require(!fs::exists(target_) || fs::is_directory(target_), "{} exists and is not a directory",
            target.string());
    locks_.emplace_back(target_.parent_path(),
                        fmt::format("another process is writing {}", target.filename().string()),
                        LockScope{.resource = target_.filename()});
    const std::vector<std::string> old_files = lock_and_list_old_files();
    const std::vector<std::string> new_files = list_files_recursively(unpacked_directory);
    std::vector<std::string> changed_files = new_files;
    if (!overwrite) {
      const std::string dataset = target.parent_path().filename();
      std::erase_if(changed_files, [&](const std::string& file) {
        return !check_replacement(unpacked_directory / file, target / file, dataset, false);
      });
      if (changed_files.empty()) return;
      check_same_model(old_files, new_files, changed_files);
    }
    staged_directory_ = scratch_directory_.emplace(target_.parent_path()).get_path() / "model";
    for (const std::string& file : changed_files)
      move_file(unpacked_directory / file, staged_directory_ / file);
    for (const std::string& file : old_files) {
      if (fs::path(file).filename().native().starts_with(".nnunet-lock.")) continue;
      if (!overwrite || (!is_training_output(file) && !std::ranges::binary_search(new_files, file))) {
        preserve_existing_file(file);
        continue;
      }
      std::error_code ignored_error;
      require(!fs::equivalent(target_ / file, archive, ignored_error),
              "installing would remove the zip itself; move it out of {}", target.string());
    }
  }

  void commit() {
    if (scratch_directory_) swap_directory(staged_directory_, target_);
  }

 private:
  std::vector<std::string> lock_and_list_old_files() {
    if (!fs::exists(target_)) return {};
    for (const std::string& name : list_directory(target_)) {
      if (name.starts_with("fold_") && fs::is_directory(target_ / name))
        locks_.emplace_back(
            target_ / name,
            "another process is training or validating this fold, so its model cannot be replaced");
    }
    return list_files_recursively(target_);
  }

  // As in training, folds belong to one model if they share a directory name, plans.json and dataset.json.
  void check_same_model(const std::vector<std::string>& old_files, const std::vector<std::string>& new_files,
                        const std::vector<std::string>& changed_files) const {
    const bool has_other_checkpoints = std::ranges::any_of(old_files, [&](const std::string& file) {
      return is_checkpoint(file) && !std::ranges::binary_search(new_files, file);
    });
    if (!has_other_checkpoints) return;
    for (const std::string name : {"plans.json", "dataset.json"}) {
      require(std::ranges::contains(new_files, name) && !std::ranges::contains(changed_files, name),
              "{} holds other checkpoints, and no common {} shows that they belong to the zip's model; pass "
              "`overwrite` to replace them",
              target_.string(), name);
    }
  }

  void preserve_existing_file(const std::string& file) const {
    const fs::path source = target_ / file, staged_file = staged_directory_ / file;
    const fs::path top_level_path = target_ / *fs::path(file).begin();
    require(!fs::is_symlink(top_level_path) || !fs::exists(staged_file),
            "cannot add files to {}, which is a symlink", top_level_path.string());
    fs::create_directories(staged_file.parent_path());
    std::error_code error;
    fs::create_hard_link(source, staged_file, error);
    if (error) fs::copy(source, staged_file, fs::copy_options::copy_symlinks);
  }

  fs::path target_, staged_directory_;
  std::deque<DirectoryLock> locks_;
  std::optional<ScratchDirectory> scratch_directory_;
};

}  // namespace

std::vector<fs::path> install_models(const fs::path& archive, const fs::path& results_directory,
                                     bool overwrite) {
  return with_error_context(archive.string(), [&] {
    const ScratchDirectory scratch_directory(results_directory);
    UnpackedArchive unpacked_archive = unpack_archive(archive, scratch_directory.get_path());
    std::erase_if(unpacked_archive.dataset_files, [&](const auto& entry) {
      const fs::path target = results_directory / entry.first;
      check_paths_differ(archive, target);
      require(!fs::is_directory(target), "{} is a directory, and the zip holds a file of that name",
              target.string());
      return !check_replacement(entry.second, target, *entry.first.begin(), overwrite);
    });
    std::deque<StagedModel> staged_models;
    std::vector<fs::path> model_directories;
    for (const auto& [destination, directory] : unpacked_archive.model_directories)
      staged_models.emplace_back(directory, model_directories.emplace_back(results_directory / destination),
                                 archive, overwrite);
    for (StagedModel& model : staged_models) model.commit();
    for (const auto& [destination, file] : unpacked_archive.dataset_files)
      move_file(file, results_directory / destination);
    return model_directories;
  });
}

}  // namespace nnunet
