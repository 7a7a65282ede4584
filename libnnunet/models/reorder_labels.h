// Gives a trained model's labels other values, by permuting the channels of its segmentation layers.
#pragma once

#include "models/trained_model.h"
#include "runtime/context.h"

namespace nnunet {

// `labels_file` is JSON that maps each label's name to its new value, at the top level or under "labels".
// Writes a model for prediction only to `output_directory`, which must be missing or empty.
void reorder_labels(const Context& context, const ModelSelection& selection, const fs::path& labels_file,
                    const fs::path& output_directory);

}  // namespace nnunet
