#include "inference/probabilities.h"

#include <numeric>

namespace nnunet {

ProbabilityWriter::ProbabilityWriter(float* values, const CaseGeometry& geometry, const LabelScheme& labels,
                                     bool receives_probabilities, ProbabilityFile* file)
    : file_(file),
      crop_origin_(values),
      has_regions_(labels.has_regions()),
      receives_probabilities_(receives_probabilities),
      voxel_count_(compute_voxel_count(geometry.get_uncropped_shape())) {
  const Shape shape = geometry.image_geometry.get_grid().shape;
  strides_ = geometry.transpose.permute_values(Shape{shape[1] * shape[2], shape[2], 1});
  for (int axis = 0; axis < 3; ++axis) crop_origin_ += geometry.crop_box.begin[axis] * strides_[axis];
  if (!has_regions_ && geometry.crop_box.get_shape() != geometry.get_uncropped_shape())
    std::fill_n(values, voxel_count_, 1);
}

void ProbabilityWriter::set_voxel(const Shape& voxel, std::span<float> logits) const {
  const float max_logit = std::ranges::max(logits);
  float sum = 0;
  for (float& value : logits) {
    if (!receives_probabilities_)
      value = has_regions_ ? 1 / (1 + std::exp(-value)) : std::exp(value - max_logit);
    sum += value;
  }
  float* destination =
      crop_origin_ + voxel[0] * strides_[0] + voxel[1] * strides_[1] + voxel[2] * strides_[2];
  for (Index c = 0; c < std::ssize(logits); ++c)
    destination[c * voxel_count_] = has_regions_ ? logits[c] : logits[c] / sum;
}

void ProbabilityWriter::record_written_values(Index value_count) {
  constexpr Index kValuesPerRelease = 1 << 22;
  const Index previous_count = written_count_.fetch_add(value_count);
  if (file_ != nullptr &&
      previous_count / kValuesPerRelease != (previous_count + value_count) / kValuesPerRelease)
    file_->release_memory();
}

ProbabilityFile::ProbabilityFile(const fs::path& file, std::span<const Index> shape)
    : writer_(file, "probabilities", shape),
      mapping_(writer_.get_temporary_path(),
               writer_.get_header_bytes() +
                   std::accumulate(shape.begin(), shape.end(), Index{sizeof(float)}, std::multiplies()),
               file) {}

}  // namespace nnunet
