// Writes a case's probabilities on the scan's original grid, to a buffer or a memory-mapped .npz file.
#pragma once

#include <atomic>

#include "dataset/labels.h"
#include "formats/npz.h"
#include "platform/mapped_file.h"
#include "preprocess/prepare.h"

namespace nnunet {

class ProbabilityFile;

class ProbabilityWriter {
 public:
  // `values` must be zero-filled. Voxels outside the crop box are background.
  // `file` is null, or the mapped file that holds the values. With `receives_probabilities`, `set_voxel`
  // stores its values unchanged.
  ProbabilityWriter(float* values, const CaseGeometry& geometry, const LabelScheme& labels,
                    bool receives_probabilities, ProbabilityFile* file = nullptr);

  // Stores the softmax (for regions, the sigmoid) of `logits`, which it overwrites. `voxel` is relative to
  // the crop box. Different voxels may be set from different threads.
  void set_voxel(const Shape& voxel, std::span<float> logits) const;

  // Call this after setting `value_count` more values. It periodically releases the file's resident pages.
  void record_written_values(Index value_count);

 private:
  ProbabilityFile* file_;
  std::atomic<Index> written_count_ = 0;
  float* crop_origin_;
  bool has_regions_, receives_probabilities_;
  Index voxel_count_;
  Shape strides_{};
};

// An .npz file that is mapped into memory, so that its values need not stay resident.
class ProbabilityFile {
 public:
  ProbabilityFile(const fs::path& file, std::span<const Index> shape);

  float* get_values() const { return reinterpret_cast<float*>(mapping_.data() + writer_.get_header_bytes()); }
  void release_memory() { mapping_.release_pages(); }
  void commit() { writer_.commit(); }

 private:
  NpzWriter writer_;
  MappedFile mapping_;
};

}  // namespace nnunet
