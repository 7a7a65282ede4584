// prediction.json and volumes.csv, which accumulate by case over all runs into one directory.
#pragma once

#include "formats/json.h"
#include "outputs/output_directory.h"

namespace nnunet {

inline constexpr const char* kPredictProducer = "predict";

struct CaseResult {
  std::string name;
  std::string outcome;  // "predicted", "kept" or an error; empty while the case is pending
  std::string mask_file;
  std::string input_sha256;                // empty if the case failed
  std::optional<std::string> volume_rows;  // lines of volumes.csv
};

// The `source` of a case's files in the output record.
std::string make_case_source(const std::string& settings_sha256, const std::string& input_sha256);

struct PredictionTables {
  Json settings;
  std::string settings_sha256;
  std::string prefix;  // "MASK_" for a single output file, whose tables list only that case
  int part_count = 1, part_index = 0;
  bool has_volumes = false;

  std::string get_volumes_name() const { return prefix + "volumes.csv"; }

  // The files that `merge_results` writes.
  std::vector<std::string> list_files() const;

  // Registers the files that version 0.1.0's prediction.json lists in the output record. `mask_name` is used
  // only if `prefix` is not empty.
  void adopt_format_1_outputs(OutputDirectory& directory, const std::string& mask_name) const;

  // Merges `results` into the tables. The caller must hold a lock that covers the tables.
  void merge_results(OutputDirectory& directory, std::span<const CaseResult> results) const;
};

}  // namespace nnunet
