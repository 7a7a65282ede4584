// The final validation of a fold: sliding-window prediction of each validation case, and its metrics.
#pragma once

#include "inference/pipeline.h"
#include "outputs/staged_directory.h"
#include "training/fold_data.h"

namespace nnunet {

// Writes FOLD/validation, including summary.json, in a staging directory that replaces the old directory only
// when complete. Also writes the masks that a cascade's next stage trains on.
class FoldValidation {
 public:
  // Checks that the results can be written. Probabilities are saved if `save_probabilities` is set or the old
  // directory contains some. If `should_discard_old_results`, the old directory is ignored.
  FoldValidation(const Context& context, const ModelDescription& model, const FoldCases& cases,
                 fs::path fold_directory, bool save_probabilities, bool should_discard_old_results);

  // Throws if predicting any case with `window` would exceed the memory budget. The weights need not be
  // loaded yet.
  void check_memory(const Context& context, const SlidingWindow& window);

  void run(const Context& context, const Pipeline& pipeline);

 private:
  void predict_cases(const Context& context, const Pipeline& pipeline,
                     std::span<const std::pair<std::string, CaseStore>> next_stages) const;
  std::unique_ptr<StagedDirectory> open_output_directory() const;

  const ModelDescription& model_;
  const FoldCases& cases_;
  fs::path fold_directory_, output_directory_ = fold_directory_ / "validation";
  bool save_probabilities_;
  std::vector<CaseGeometry> geometries_;
  Index max_case_bytes_ = 0;  // set by check_memory
};

}  // namespace nnunet
