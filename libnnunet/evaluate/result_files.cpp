#include "evaluate/result_files.h"

#include <ranges>

#include "dataset/cases.h"

namespace nnunet {

std::vector<std::string> list_mask_files(const std::string& mask_name, const Grid& grid) {
  return std::ranges::to<std::vector<std::string>>(list_written_files(mask_name, grid));
}

void write_staged_summary(EvaluationSummary summary, const fs::path& staging_directory,
                          const fs::path& final_directory) {
  for (CaseMetrics& case_metrics : summary.cases)
    case_metrics.prediction_file = final_directory / case_metrics.prediction_file.filename();
  write_json(staging_directory / "summary.json", summary.to_json());
}

void adopt_unrecorded_results(OutputRecord& record, const fs::path& directory, const std::string& producer,
                              std::vector<std::string> mask_names) {
  const bool has_summary = fs::exists(directory / "summary.json"),
             has_record = record.has_history("summary.json");
  if (has_record && (!has_summary || record.find_entry("summary.json"))) return;
  if (has_summary) {
    for (const Json& entry :
         get_json_field(read_json(directory / "summary.json"), "metric_per_case", Json::array()))
      mask_names.push_back(fs::path(get_json_field<std::string>(entry, "prediction_file", "")).filename());
  }
  std::vector<std::string> files{"summary.json", "dataset.json", "plans.json"};
  for (const std::string& name : mask_names) {
    files.append_range(list_mask_files(name, Grid()));
    for (const char* extension : {".npz", ".pkl"}) files.push_back(strip_image_extension(name) + extension);
  }
  for (const std::string& file : files) {
    // With `has_record`, nnU-Net has overwritten a directory that this program wrote. nnU-Net writes
    // summary.json last, so a newer file was edited by the user and stays protected.
    std::error_code ignored_error;
    if (has_record && fs::last_write_time(directory / file, ignored_error) >
                          fs::last_write_time(directory / "summary.json"))
      continue;
    record.import_legacy_entry({.file = file, .producer = producer});
  }
}

}  // namespace nnunet
