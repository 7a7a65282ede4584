// Copies of a model's files without the names and paths of training cases.
#pragma once

#include "platform/files.h"

namespace nnunet {

// Writes the redacted version of `file` to `redacted_file` and returns true, or returns false if `file` has
// nothing to redact. The file's name determines its format. With `should_keep_case_names`, a summary keeps
// its per-case metrics under bare file names.
bool write_redacted_copy(const fs::path& file, const fs::path& redacted_file, const std::string& dataset,
                         bool should_keep_case_names = false);

// The same for a checkpoint. Tensors are copied unchanged, and nnU-Net can load the result.
bool write_redacted_checkpoint(const fs::path& file, const fs::path& redacted_file);

}  // namespace nnunet
