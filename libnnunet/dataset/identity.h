// Content hashes of cases and a canonical form of label definitions, used to detect changes to a dataset.
#pragma once

#include "dataset/cases.h"

namespace nnunet {

// Returns the label values and output channels of `labels` as comparable JSON. The order of keys in
// dataset.json affects it only where that order determines the network's outputs.
Json describe_labels(const LabelScheme& labels);

// Returns the SHA-256 of a labelled case, from the content hashes computed while reading its images and
// labels.
std::string combine_case_hashes(const CaseFiles& files, const LabelScheme& labels,
                                const std::string& image_hash, const std::string& label_hash);

// Returns the same hash as `combine_case_hashes`, by hashing the files without decoding them.
std::string hash_case(const CaseFiles& files, const LabelScheme& labels);

}  // namespace nnunet
