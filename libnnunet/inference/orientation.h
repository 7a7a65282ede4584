// The orientation of a model's training scans, for plans that do not record it.
#pragma once

#include "models/trained_model.h"

namespace nnunet {

// The suffix of the error message for scans that cannot be predicted without that orientation.
inline constexpr const char* kUnknownOrientationMessage =
    "and the model does not record the orientation of its training scans; specify that with `orientation` "
    "(for example RAS), or pass `orientation` stored to predict without reorienting";

// Infers the orientation from "image_orientation" in dataset.json, or else from the model's preprocessed or
// raw dataset, and logs the source. Returns "" if neither is available.
std::string infer_model_orientation(const Context& context, const ModelDescription& model,
                                    const fs::path& model_directory);

}  // namespace nnunet
