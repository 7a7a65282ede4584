// The files in a directory of evaluated masks, such as a fold's validation directory.
#pragma once

#include "evaluate/evaluate.h"
#include "outputs/output_directory.h"

namespace nnunet {

// The mask's file and, for a 3D TIFF, the sidecar that holds its spacing.
std::vector<std::string> list_mask_files(const std::string& mask_name, const Grid& grid);

// Writes `staging_directory`/summary.json, with the paths that the masks will have in `final_directory`.
void write_staged_summary(EvaluationSummary summary, const fs::path& staging_directory,
                          const fs::path& final_directory);

// Version 0.1.0 and nnU-Net write no output record in the result directories whose names they choose. If
// `record` does not cover the summary.json in `directory`, this registers the files of the cases in that
// summary and of `mask_names` under the item "".
void adopt_unrecorded_results(OutputRecord& record, const fs::path& directory, const std::string& producer,
                              std::vector<std::string> mask_names = {});

}  // namespace nnunet
