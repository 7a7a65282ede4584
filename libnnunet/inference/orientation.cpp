#include "inference/orientation.h"

#include <map>

#include "dataset/cases.h"
#include "dataset/reader_choice.h"
#include "dataset/workspace.h"
#include "preprocess/properties.h"

namespace nnunet {
namespace {

constexpr std::size_t kMaxSampleCount = 32;

// Converts the value of "image_orientation", a key from the Spinal Cord Toolbox. Its letters name the side
// where each axis starts, whereas this library's name the side where it ends.
std::string convert_image_orientation(std::string letters) {
  compute_reorientation(Grid(), letters);  // throws if `letters` is not a valid orientation
  constexpr std::string_view kOppositePairs = "LRAPSI";
  for (char& letter : letters) letter = kOppositePairs[kOppositePairs.find(letter) ^ 1];
  return letters;
}

// Counts the orientations of up to kMaxSampleCount evenly spaced `files`. Unreadable files are skipped.
std::map<std::string, int> count_orientations(std::span<const fs::path> files,
                                              const std::function<Grid(const fs::path&)>& read_grid) {
  std::map<std::string, int> counts;
  const std::size_t sample_count = std::min(files.size(), kMaxSampleCount);
  for (std::size_t i = 0; i < sample_count; ++i) {
    try {
      const Grid grid = read_grid(files[i * files.size() / sample_count]);
      if (has_orientation(grid)) ++counts[get_orientation_code(grid)];
    } catch (const Error&) {
      continue;
    }
  }
  return counts;
}

// Counts the orientations in `directory`, a raw or preprocessed dataset. Returns no counts if its label or
// channel names differ from the model's, since it is then another dataset with the same name.
std::map<std::string, int> count_dataset_orientations(const fs::path& directory,
                                                      const ModelDescription& model) {
  const auto dataset = DatasetDescription::read(directory / "dataset.json");
  if (dataset.labels.names != model.dataset.labels.names ||
      dataset.channel_names != model.dataset.channel_names)
    return {};
  std::vector<fs::path> files;
  if (const fs::path preprocessed_directory = directory / model.configuration.data_identifier;
      fs::is_directory(preprocessed_directory) && !fs::is_directory(directory / "gt_segmentations")) {
    for (const std::string& name : list_directory(preprocessed_directory)) {
      if (parse_properties_file_name(name)) files.push_back(preprocessed_directory / name);
    }
    return count_orientations(files, [&](const fs::path& file) {
      return read_case_geometry(file, model.plans.transpose).image_geometry.get_grid();
    });
  }
  if (fs::is_directory(directory / "gt_segmentations")) {
    for (const auto& [name, file] : find_masks(directory / "gt_segmentations")) files.push_back(file);
  } else {
    for (const CaseFiles& training_case : find_training_cases(directory, dataset))
      files.push_back(training_case.image_files[0]);
  }
  return count_orientations(
      files, [&](const fs::path& file) { return read_image_geometry(model.plans.reader, file).stored_grid; });
}

}  // namespace

std::string infer_model_orientation(const Context& context, const ModelDescription& model,
                                    const fs::path& model_directory) {
  if (const auto letters = get_json_field<std::string>(model.dataset.json, "image_orientation", "");
      !letters.empty()) {
    std::string orientation = with_error_context("\"image_orientation\" in the model's dataset.json",
                                                 [&] { return convert_image_orientation(letters); });
    context.log("Scans are reoriented to {}, which the model's \"image_orientation\" calls {}", orientation,
                letters);
    return orientation;
  }
  const Workspace workspace = Workspace::from_environment(
      {.thread_count = context.thread_count, .memory_budget_bytes = context.memory_budget_bytes});
  const fs::path results_parent = model_directory.parent_path().parent_path().parent_path();
  for (const fs::path& root : {workspace.preprocessed_directory, results_parent / "nnUNet_preprocessed",
                               workspace.raw_directory, results_parent / "nnUNet_raw"}) {
    const fs::path directory = root / model.plans.dataset_name;
    std::map<std::string, int> counts;
    try {
      if (fs::exists(directory)) counts = count_dataset_orientations(directory, model);
    } catch (const std::runtime_error& error) {
      context.log("{} says nothing about the model's orientation: {}", directory.string(), error.what());
    }
    if (counts.empty()) continue;
    std::string orientation =
        std::ranges::max_element(counts, {}, [](const auto& entry) { return entry.second; })->first;
    context.log("Scans are reoriented to {}, the {} of the training scans in {}", orientation,
                counts.size() > 1 ? "most frequent orientation" : "orientation", directory.string());
    return orientation;
  }
  return "";
}

}  // namespace nnunet
