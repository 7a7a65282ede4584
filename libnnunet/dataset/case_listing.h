// Assigns every entry of a directory to a case, to a failure, or to the skipped entries.
#pragma once

#include <set>

#include "dataset/cases.h"

namespace nnunet {

struct CaseListing {
  std::vector<CaseFiles> cases;  // sorted by name
  std::vector<CaseFailure> failures;
  std::vector<std::string> skipped_names;
};

struct CaseListingOptions {
  Index channel_count = 1;
  // File stems that are complete case names, even if they end in digits that resemble a channel suffix.
  std::set<std::string> case_names;
  // DICOM files to skip, because the caller has determined that they are not standalone images.
  std::set<fs::path> excluded_files;
};

CaseListing list_cases(const fs::path& directory, const CaseListingOptions& options);

// The file name without its image or DICOM extension.
std::string get_image_stem(const std::string& file_name);

// Returns the entries of `directory` that are neither in `images` nor the detached data file or sidecar of
// one of them.
std::vector<std::string> list_unused_entries(const fs::path& directory, std::span<const fs::path> images);

void log_skipped_entries(const Context& context, const fs::path& directory,
                         std::span<const std::string> names);

}  // namespace nnunet
