// Generates, reads and updates cross-validation splits. New five-fold splits are identical to nnU-Net's.
#pragma once

#include "platform/files.h"
#include "runtime/context.h"

namespace nnunet {

struct Split {
  std::vector<std::string> train;
  std::vector<std::string> validation;
  bool operator==(const Split&) const = default;
};

std::vector<Split> make_five_fold_splits(std::vector<std::string> cases);
std::vector<Split> read_splits(const fs::path& file);
void write_splits(const fs::path& file, std::span<const Split> splits);

// Returns "all", or the fold number without leading zeros. Throws for any other `fold`.
std::string parse_fold_name(const std::string& fold);

// Expands a list such as "all", "0-4" or "0,2" to individual folds.
std::vector<std::string> parse_fold_list(const std::string& fold_list);

// Generates splits for `cases`. A case that is already in `existing` stays in its fold.
using SplitGenerator = std::function<std::vector<Split>(const std::vector<std::string>& cases,
                                                        std::span<const Split> existing_splits)>;

// The default generator. Each new case is assigned to the fold with the fewest validation cases.
std::vector<Split> generate_five_fold_splits(const std::vector<std::string>& cases,
                                             std::span<const Split> existing_splits);

// Creates `file` if it is missing. If `generate` produced it and it was not edited since, updates it to
// contain exactly `cases`. Any other file is user-provided, and is not modified.
void update_generated_splits(const Context& context, const fs::path& file, std::vector<std::string> cases,
                             const SplitGenerator& generator = generate_five_fold_splits);

// Returns the split for `fold` from `file`. Fold "all" trains and validates on all `cases`, and a fold past
// the last split in `file` gets a seeded 80:20 split.
Split get_fold_split(const Context& context, const fs::path& file, std::vector<std::string> cases,
                     const std::string& fold);

}  // namespace nnunet
