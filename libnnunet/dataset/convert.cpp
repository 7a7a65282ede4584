#include "dataset/convert.h"

#include <fmt/ranges.h>

#include "dataset/case_listing.h"
#include "runtime/parallel.h"

namespace nnunet {
namespace {

// Copies `file` into `directory`, as one file per channel (NAME_0000 and so on). If `channel_count` is 0, the
// file is copied unchanged under its original name.
void convert_file(const fs::path& file, const fs::path& output_directory, Index channel_count) {
  const std::string name = file.filename().string();
  const fs::path sidecar = find_spacing_sidecar(file);
  require(!sidecar.empty() || list_image_files(file).size() == 1,
          "the voxel data is in a detached file; save the image as a single file");
  if (!sidecar.empty()) copy_file_atomically(sidecar, output_directory / sidecar.filename());
  if (channel_count == 0) return copy_file_atomically(file, output_directory / name);
  std::vector<fs::path> output_files;
  output_files.reserve(channel_count);
  for (Index c = 0; c < channel_count; ++c) {
    output_files.push_back(output_directory / fmt::format("{}_{:04}{}", strip_image_extension(name), c,
                                                          get_image_extension(name)));
  }
  if (channel_count == 1 && read_image_geometry({}, file).channel_count == 1)
    return copy_file_atomically(file, output_files[0]);
  split_channels(file, output_files);
}

void convert_task(const Context& context, const Workspace& workspace, const fs::path& task_directory,
                  const std::string& dataset_name, bool should_split_channels) {
  const auto description = DatasetDescription::read(task_directory / "dataset.json");
  const auto id = dataset_name.starts_with("Dataset")
                      ? parse_dataset_id(validate_path_component(dataset_name))
                      : std::nullopt;
  if (!id)
    fail("invalid dataset name {:?}; expected DatasetID_NAME, such as Dataset004_Hippocampus", dataset_name);
  const auto conflicting_datasets = workspace.find_datasets_by_id(*id);
  require(conflicting_datasets.empty(), "dataset ID {} is taken by {}; choose another ID", *id,
          fmt::join(conflicting_datasets, ", "));

  std::vector<std::string> files;
  Index max_file_bytes = 0;
  for (const std::string subdirectory : {"imagesTr", "labelsTr", "imagesTs", "labelsTs"}) {
    if (subdirectory.ends_with("Ts") && !fs::exists(task_directory / subdirectory)) continue;
    std::vector<fs::path> images;
    for (const std::string& name : list_directory(task_directory / subdirectory)) {
      if (get_image_extension(name).empty() || name.starts_with('_')) continue;
      files.push_back((fs::path(subdirectory) / name).string());
      images.push_back(task_directory / files.back());
      max_file_bytes = std::max(max_file_bytes, static_cast<Index>(fs::file_size(images.back())));
    }
    log_skipped_entries(context, task_directory / subdirectory,
                        list_unused_entries(task_directory / subdirectory, images));
  }
  // Convert into a hidden staging directory, so that a failure leaves no partial dataset that occupies the
  // ID.
  const ScratchDirectory scratch_directory(workspace.raw_directory);
  const fs::path staging_directory = scratch_directory.get_path() / dataset_name;
  for_each_case(context, "Converting", files, 8 * max_file_bytes, [&](Index i) {
    const bool needs_channel_suffix = should_split_channels && files[i].starts_with("images");
    convert_file(task_directory / files[i], (staging_directory / files[i]).parent_path(),
                 needs_channel_suffix ? description.get_channel_count() : 0);
  });
  write_json(staging_directory / "dataset.json", description.json);
  fs::rename(staging_directory, workspace.raw_directory / dataset_name);
  context.log("Wrote {}", (workspace.raw_directory / dataset_name).string());
}

}  // namespace

std::string convert_decathlon_task(const Context& context, const Workspace& workspace,
                                   const fs::path& task_directory, std::optional<int> id) {
  require(fs::is_directory(task_directory), "the task directory {} does not exist", task_directory.string());
  const std::string task_name = get_path_basename(task_directory);
  const bool has_task_id = parse_dataset_id(task_name).has_value();
  if (!id) id = parse_dataset_id(task_name);
  if (!id)
    fail("{} has no task ID in its name, as Task04_Hippocampus has; pass the dataset ID with `overwrite_id`",
         task_directory.string());
  std::string dataset_name = fmt::format("Dataset{:03}_{}", *id,
                                         has_task_id ? task_name.substr(task_name.find('_') + 1) : task_name);
  convert_task(context, workspace, task_directory, dataset_name, /*should_split_channels=*/true);
  return dataset_name;
}

void convert_v1_task(const Context& context, const Workspace& workspace, const fs::path& task_directory,
                     const std::string& dataset_name) {
  convert_task(context, workspace, task_directory, dataset_name, /*should_split_channels=*/false);
}

}  // namespace nnunet
