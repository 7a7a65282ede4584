// Checks that preprocessed cases still match the raw dataset that they were made from.
#pragma once

#include "dataset/description.h"
#include "preprocess/store.h"

namespace nnunet {

// Throws if a case's raw files were changed or removed, or the labels were redefined, since preprocessing.
// `dataset` is the preprocessed directory's description. Does nothing if the raw dataset is absent, as is
// common on a cluster.
void check_against_raw_dataset(const Context& context, const fs::path& raw_directory,
                               const fs::path& preprocessed_directory, const CaseStore& store,
                               const DatasetDescription& dataset, const ImageReader& reader);

}  // namespace nnunet
