// Resamples logits and converts them to labels in one pass, slice by slice.
#pragma once

#include "inference/probabilities.h"

namespace nnunet {

class Exporter {
 public:
  // `probabilities` may be null.
  Exporter(const LabelScheme& labels, Resampling resampling, ProbabilityWriter* probabilities);

  // Call this with increasing `z`. `logits` has the layout (y, x, class).
  void push_slice(Index z, std::span<const float> logits);
  Mask take_mask() { return std::move(mask_); }

 private:
  struct Slice {
    const float* logits = nullptr;
    Buffer<Label> selections;  // of LabelRule
  };

  void write_row(const Slice& low_slice, const Slice& high_slice, Index z, Index y,
                 std::span<float> interpolated_logits);

  const LabelScheme& labels_;
  Resampling resampling_;
  ProbabilityWriter* probabilities_;
  Index class_count_;
  Slice previous_slice_, current_slice_;
  Buffer<float> previous_logits_;
  Index written_slice_count_ = 0;
  Mask mask_;
};

}  // namespace nnunet
