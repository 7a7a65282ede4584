#include "models/convert_checkpoints.h"

#include <set>

#include "formats/safetensors.h"
#include "model_archive/checkpoint_files.h"
#include "platform/directory_lock.h"

namespace nnunet {
namespace {

std::set<fs::path> find_fold_directories(std::span<const fs::path> directories) {
  std::set<fs::path> fold_directories;
  const auto add_if_fold = [&](const fs::path& path) {
    if (path.filename().native().starts_with("fold_") && fs::is_directory(path))
      fold_directories.insert(fs::canonical(path));
  };
  for (const fs::path& directory : directories) {
    require(fs::is_directory(directory), "{} is not a directory", directory.string());
    add_if_fold(fs::canonical(directory));
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(directory))
      add_if_fold(entry.path());
  }
  require(!fold_directories.empty(), "`input` contains no fold directory (fold_N)");
  return fold_directories;
}

void convert_checkpoint(const fs::path& file, const ConversionOptions& options) {
  const fs::path target = get_other_format_path(file);
  const auto source = open_checkpoint_source(file);
  const std::string expected_hash = compute_content_sha256(*source);
  const auto is_converted = [&] {
    return compute_content_sha256(SafetensorsReader(target)) == expected_hash;
  };
  const bool should_write = options.overwrite || !fs::exists(target);
  if (should_write) write_safetensors(target, source->get_root(), *source);
  require(with_error_context(target.filename().string(), is_converted), "{} has other contents{}",
          target.filename().string(), should_write ? "" : "; pass `overwrite` to replace it");
  if (!options.should_keep_pth) fs::remove(file);
}

}  // namespace

void convert_checkpoints(const Context& context, const ConversionOptions& options) {
  for (const std::string& name : options.checkpoints)
    require(validate_path_component(name).ends_with(".pth"), "`checkpoint` is {:?}; expected a .pth name",
            name);
  std::vector<Error> errors;
  int converted_count = 0;
  for (const fs::path& directory : find_fold_directories(options.directories)) {
    if (!fs::exists(resolve_checkpoint_file(directory / "checkpoint_final.pth"))) {
      context.log("Skipping {}, which has no final checkpoint", directory.string());
      continue;
    }
    for (const std::string& name : options.checkpoints) {
      context.check_cancelled();
      if (!fs::exists(directory / name)) continue;
      try {
        with_error_context((directory / name).string(), [&] {
          const DirectoryLock lock(directory, "another process is training or validating this fold");
          convert_checkpoint(directory / name, options);
        });
        ++converted_count;
      } catch (const Error& error) {
        errors.push_back(error);
      }
    }
  }
  context.log("Converted {} checkpoints", converted_count);
  fail_if_any(errors, "these checkpoints were not converted, and are unchanged");
}

}  // namespace nnunet
