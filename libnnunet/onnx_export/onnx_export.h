// Exports a trained network as an ONNX file, for other runtimes.
#pragma once

#include "models/trained_model.h"

namespace nnunet {

// The graph maps the input "image", a batch of patches, to the output "logits", averaged over the selected
// folds. The metadata entries "preprocessing" and "inference" describe how to convert a scan to patches and
// logits to labels.
void export_onnx(const Context& context, const ModelSelection& selection, const fs::path& file,
                 bool overwrite = false);

}  // namespace nnunet
