// Postprocessing that keeps only the largest connected component, and its selection by cross-validation.
#pragma once

#include "evaluate/evaluate.h"
#include "image/components.h"

namespace nnunet {

// A step keeps the largest connected component of `target.labels` and sets the others to background.
struct PostprocessingStep {
  Target target;
  bool is_whole_foreground = false;
};
using Postprocessing = std::vector<PostprocessingStep>;

// The file in a model directory whose steps prediction applies by default.
inline constexpr const char* kDefaultPostprocessingFile = "default_postprocessing.pkl";

// Read and write nnU-Net's postprocessing.pkl. Reading also takes its postprocessing.json, and rejects steps
// on labels that `labels` does not declare.
Postprocessing read_postprocessing(const fs::path& requested_file, const LabelScheme& labels);
void write_postprocessing(const fs::path& file, const Postprocessing& steps);

void postprocess_mask(Mask& mask, std::span<const PostprocessingStep> steps,
                      Connectivity connectivity = Connectivity::full);
void postprocess_directory(const Context& context, const ImageReader& reader, const fs::path& input_directory,
                           const fs::path& output_directory, const Postprocessing& steps,
                           bool overwrite = false);

// Selects the steps that improve the Dice. Writes postprocessing.pkl and postprocessing.json to the
// prediction directory, summary.json unless another command wrote one and, with `should_keep_masks`, the
// postprocessed masks to the subdirectory "postprocessed". Returns the metrics after postprocessing.
EvaluationSummary determine_postprocessing(const Context& context, const Evaluation& evaluation,
                                           bool should_keep_masks, bool overwrite = false);

// Drops each step that would remove a component of more than 3 voxels from any ground-truth mask in
// `truth_directory`.
Postprocessing keep_steps_that_preserve_truth(const Context& context, const ImageReader& reader,
                                              const fs::path& truth_directory, Postprocessing steps);

}  // namespace nnunet
