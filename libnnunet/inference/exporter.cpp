#include "inference/exporter.h"

#include "inference/logits.h"
#include "runtime/parallel.h"

namespace nnunet {
namespace {

// A vectorised argmax is faster than the scalar rule only above 4 classes.
Label compute_selection(const LabelScheme& labels, const float* logits, Index class_count) {
  if (!labels.has_regions() && class_count > 4) return find_logit_argmax(logits, class_count);
  return LabelRule{labels.has_regions()}.compute_selection(static_cast<int>(class_count),
                                                           [&](int c) { return logits[c]; });
}

}  // namespace

Exporter::Exporter(const LabelScheme& labels, Resampling resampling, ProbabilityWriter* probabilities)
    : labels_(labels),
      resampling_(std::move(resampling)),
      probabilities_(probabilities),
      class_count_(labels.get_output_channel_count()),
      mask_(1, resampling_.get_output_shape()) {}

// If all eight corners have the same selection, so does every interpolated point. So logits are interpolated
// only at label boundaries, unless probabilities are requested.
void Exporter::write_row(const Slice& low_slice, const Slice& high_slice, Index z, Index y,
                         std::span<float> interpolated_logits) {
  const auto& [z_table, y_table, x_table] = resampling_.axes;
  std::array<const Label*, 4> label_rows{};
  std::array<const float*, 4> logits{};
  std::array<float, 4> row_weights{};
  for (int i = 0; i < 4; ++i) {
    const Slice& slice = i < 2 ? low_slice : high_slice;
    const Index row_offset =
        (i % 2 == 0 ? y_table.indices[y] : y_table.get_next_index(y)) * x_table.input_size;
    label_rows[i] = slice.selections.data() + row_offset;
    logits[i] = slice.logits + row_offset * class_count_;
    row_weights[i] = static_cast<float>((i < 2 ? 1 - z_table.fractions[z] : z_table.fractions[z]) *
                                        (i % 2 == 0 ? 1 - y_table.fractions[y] : y_table.fractions[y]));
  }
  Label* output_row = mask_.get_row(0, z, y);
  for (Index x = 0; x < x_table.size(); ++x) {
    const std::array<Index, 2> columns{x_table.indices[x], x_table.get_next_index(x)};
    Label label = label_rows[0][columns[0]];
    int difference = 0;
    for (const Label* row : label_rows) difference |= (row[columns[0]] ^ label) | (row[columns[1]] ^ label);
    if (difference != 0 || probabilities_ != nullptr) {
      const auto x_fraction = static_cast<float>(x_table.fractions[x]);
      std::array<const float*, 8> corners{};
      std::array<float, 8> weights{};
      for (int i = 0; i < 8; ++i) {
        corners[i] = logits[i / 2] + columns[i % 2] * class_count_;
        weights[i] = row_weights[i / 2] * (i % 2 == 0 ? 1 - x_fraction : x_fraction);
      }
      interpolate_corner_logits(corners, weights, interpolated_logits);
      if (difference != 0) label = compute_selection(labels_, interpolated_logits.data(), class_count_);
      if (probabilities_ != nullptr) probabilities_->set_voxel({z, y, x}, interpolated_logits);
    }
    output_row[x] = labels_.get_label(label);
  }
  if (probabilities_ != nullptr) probabilities_->record_written_values(x_table.size() * class_count_);
}

void Exporter::push_slice(Index z, std::span<const float> logits) {
  const AxisTable& z_table = resampling_.axes[0];
  current_slice_.logits = logits.data();
  current_slice_.selections.resize(logits.size() / class_count_);
  parallel_for_chunks(std::ssize(current_slice_.selections), 8192, [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i)
      current_slice_.selections[i] = compute_selection(labels_, &logits[i * class_count_], class_count_);
  });
  const Index first_slice = written_slice_count_, height = mask_.shape[1];
  while (written_slice_count_ < z_table.size() && z_table.get_next_index(written_slice_count_) <= z)
    ++written_slice_count_;
  parallel_for_chunks((written_slice_count_ - first_slice) * height, ceil_div(8192, mask_.shape[2]),
                      [&](Index begin, Index end) {
                        std::vector<float> interpolated_logits(class_count_);
                        for (Index row = begin; row < end; ++row) {
                          const Index slice = first_slice + row / height;
                          write_row(z_table.indices[slice] < z ? previous_slice_ : current_slice_,
                                    current_slice_, slice, row % height, interpolated_logits);
                        }
                      });

  if (written_slice_count_ == z_table.size() || z_table.indices[written_slice_count_] > z) return;
  previous_logits_.assign(logits.begin(), logits.end());
  std::swap(previous_slice_, current_slice_);
  previous_slice_.logits = previous_logits_.data();
}

}  // namespace nnunet
