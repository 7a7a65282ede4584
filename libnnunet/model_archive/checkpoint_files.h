// The two file formats of a checkpoint: .pth, and nnU-Net 2.9's .safetensors.
#pragma once

#include "formats/pickle_graph.h"
#include "formats/tensor_source.h"

namespace nnunet {

bool is_safetensors_file(const fs::path& file);
bool is_checkpoint_file(const fs::path& file);

// Exchanges the two extensions. Any other name is returned unchanged.
fs::path get_other_format_path(const fs::path& file);

// Returns `file`, unless it is missing and the same checkpoint exists in the other format.
fs::path resolve_checkpoint_file(const fs::path& file);

// `decode` selects the parts of a .pth file's pickle to decode; the default is all.
std::unique_ptr<TensorSource> open_checkpoint_source(
    const fs::path& file, const std::function<Pickle(const PickleGraph&)>& decode = {});

}  // namespace nnunet
