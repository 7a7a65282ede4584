#include "labels/overlap_counts.h"

#include <map>

namespace nnunet {

double OverlapCounts::compute_dice() const {
  const Index denominator = 2 * true_positive_count + false_positive_count + false_negative_count;
  return denominator == 0 ? NAN
                          : 2 * static_cast<double>(true_positive_count) / static_cast<double>(denominator);
}

double OverlapCounts::compute_iou() const {
  const Index denominator = true_positive_count + false_positive_count + false_negative_count;
  return denominator == 0 ? NAN : static_cast<double>(true_positive_count) / static_cast<double>(denominator);
}

std::vector<OverlapCounts> count_overlap(std::span<const Label> truth, std::span<const Label> prediction,
                                         std::span<const Target> targets, std::optional<int> ignore_label) {
  std::map<Label, std::map<Label, Index>> confusion_matrix;
  for_each_run(truth, [&](Label true_label, Index begin, Index end) {
    if (true_label == ignore_label) return;
    auto& row = confusion_matrix[true_label];
    for_each_run(prediction.subspan(begin, end - begin),
                 [&](Label predicted_label, Index run_begin, Index run_end) {
                   row[predicted_label] += run_end - run_begin;
                 });
  });
  std::vector<OverlapCounts> overlaps(targets.size());
  for (std::size_t t = 0; t < targets.size(); ++t) {
    OverlapCounts& overlap = overlaps[t];
    for (const auto& [true_label, row] : confusion_matrix) {
      const bool is_true_target = targets[t].contains(true_label);
      for (const auto& [predicted_label, count] : row) {
        if (targets[t].contains(predicted_label)) {
          (is_true_target ? overlap.true_positive_count : overlap.false_positive_count) += count;
        } else {
          (is_true_target ? overlap.false_negative_count : overlap.true_negative_count) += count;
        }
      }
    }
  }
  return overlaps;
}

}  // namespace nnunet
