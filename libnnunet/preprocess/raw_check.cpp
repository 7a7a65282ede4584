#include "preprocess/raw_check.h"

#include <fmt/ranges.h>

#include <map>
#include <ranges>

#include "dataset/identity.h"
#include "runtime/parallel.h"

namespace nnunet {
namespace {

// Compares the raw labels with their copy in gt_segmentations. This is the fallback for cases that have no
// content hash, because version 0.1.0 or nnU-Net preprocessed them.
bool has_same_labels(const fs::path& raw_file, const fs::path& copied_file, const ImageReader& reader,
                     const LabelScheme& labels) {
  if (!fs::exists(copied_file) || hash_image_files({&raw_file, 1}) == hash_image_files({&copied_file, 1}))
    return true;
  const ImageGeometry image_geometry = read_image_geometry(reader, copied_file);
  return read_labels(reader, raw_file, image_geometry, labels) ==
         read_labels(reader, copied_file, image_geometry, labels);
}

}  // namespace

void check_against_raw_dataset(const Context& context, const fs::path& raw_directory,
                               const fs::path& preprocessed_directory, const CaseStore& store,
                               const DatasetDescription& dataset, const ImageReader& reader) {
  if (!fs::exists(raw_directory / "dataset.json")) return;
  const auto raw_dataset = DatasetDescription::read(raw_directory / "dataset.json");
  require(describe_labels(raw_dataset.labels) == describe_labels(dataset.labels),
          "the labels in {} differ from those in {}; run nnunet_plan_and_preprocess again",
          (raw_directory / "dataset.json").string(), (preprocessed_directory / "dataset.json").string());
  std::map<std::string, CaseFiles> raw_cases;
  try {
    // Skip the "numTraining" check, so that a removed case is reported by name below.
    DatasetDescription dataset_without_count = raw_dataset;
    dataset_without_count.json.erase("numTraining");
    for (const CaseFiles& files : find_training_cases(raw_directory, dataset_without_count))
      raw_cases[files.name] = files;
  } catch (const Error& error) {
    return context.log("The preprocessed cases cannot be compared with the raw ones: {}", error.what());
  }

  const std::vector<std::string> names = store.list_case_names();
  std::vector<std::string> problems(names.size());
  for_each_case(context, "Checking raw cases", names, 0, [&](Index i) {
    const auto raw_case = raw_cases.find(names[i]);
    if (raw_case == raw_cases.end()) {
      problems[i] = names[i] + " was removed";
      return;
    }
    const CaseFiles& files = raw_case->second;
    // dataset.json may list files that exist only on another machine.
    if (!fs::exists(files.label_file) || !fs::exists(files.image_files[0])) return;
    const std::string stored_hash = store.read_case_stamp(names[i]).case_sha256;
    const fs::path copied_labels =
        preprocessed_directory / "gt_segmentations" / (names[i] + dataset.file_extension);
    const bool is_unchanged = stored_hash.empty()
                                  ? has_same_labels(files.label_file, copied_labels, reader, dataset.labels)
                                  : stored_hash == hash_case(files, dataset.labels);
    if (!is_unchanged) problems[i] = names[i] + " was changed";
  });
  std::erase(problems, "");
  fail_if_any(problems,
              fmt::format("{} no longer matches its preprocessed cases; run nnunet_preprocess again",
                          raw_directory.string()));

  for (const std::string& name : names) raw_cases.erase(name);
  if (!raw_cases.empty())
    context.log("Warning: these {} raw cases are not preprocessed, so they are not used: {}",
                raw_cases.size(), fmt::join(std::views::keys(raw_cases), ", "));
}

}  // namespace nnunet
