// Evaluates a directory of predicted masks against the ground truth.
#pragma once

#include "evaluate/overlap.h"

namespace nnunet {

struct Evaluation {
  fs::path truth_directory;
  fs::path prediction_directory;
  ImageReader reader;
  std::vector<Target> targets;  // with the declared label values, as stored in the mask files
  std::optional<int> ignore_label;
  bool allow_missing = true;  // allow cases without a prediction

  static Evaluation from_label_scheme(const fs::path& truth_directory, const fs::path& prediction_directory,
                                      const ImageReader& reader, const LabelScheme& labels);
};

// A predicted mask and its ground truth, on the same grid.
struct MaskPair {
  Index index;
  const std::string& name;
  const fs::path& prediction_file;
  const ImageGeometry& geometry;
  const Mask& truth;
  Mask& prediction;
};

// Computes the overlap counts of every case. `on_mask_pair`, if set, is called on each pair before counting
// and may modify its prediction. Calls for different cases run in parallel.
EvaluationSummary evaluate_predictions(const Context& context, const Evaluation& evaluation,
                                       const std::function<void(const MaskPair&)>& on_mask_pair = {});

void log_evaluation_summary(const Context& context, const EvaluationSummary& summary);

// Returns the largest voxel count among `files`, from their headers. An unreadable file counts as 0.
Index find_max_voxel_count(const ImageReader& reader, std::span<const fs::path> files);

}  // namespace nnunet
