// The preprocessed cases that patches are extracted from. Decoded cases are cached up to a memory budget.
#pragma once

#include <mutex>

#include "preprocess/store.h"

namespace nnunet {

// The voxels of a whole case, or of a box within it.
struct CaseData {
  Image image;
  Mask mask;
  Mask previous_stage_mask;  // only in a cascade
  Shape origin{};            // the position of the first voxel within the case

  Box to_local_box(Box box) const {
    for (int axis = 0; axis < 3; ++axis) {
      box.begin[axis] -= origin[axis];
      box.end[axis] -= origin[axis];
    }
    return box;
  }
};

struct CaseSamplingInfo {
  Shape shape{};
  std::vector<ClassLocations> foreground_locations;  // one entry per class or region that occurs in the case
  ClassLocations annotated_locations;                // empty without an ignore label
};

// Thread-safe.
class TrainingSet {
 public:
  // `previous_stage_directory` holds the masks that a cascade's previous stage predicted, or is empty.
  TrainingSet(CaseStore store, std::vector<std::string> names, Index channel_count,
              const LabelScheme& label_scheme, fs::path previous_stage_directory, Index cache_bytes);

  Index size() const { return std::ssize(names_); }
  const std::string& get_case_name(Index i) const { return names_[i]; }
  const CaseSamplingInfo& get_sampling_info(Index i) const { return load_entry(i).sampling_info; }

  // Returns at least the voxels within `box`, which must lie inside the case.
  std::shared_ptr<const CaseData> get_case_data(Index i, const Box& box) const;

  double get_reading_seconds() const { return reading_seconds_; }  // summed over all threads

 private:
  struct Entry {
    std::mutex mutex;
    bool is_loaded = false;
    CaseSamplingInfo sampling_info;
    std::shared_ptr<const CaseData> cached_data;
  };

  const Entry& load_entry(Index i) const;
  std::shared_ptr<const CaseData> read_case(Index i, const Shape& shape, const std::optional<Box>& box) const;

  CaseStore store_;
  std::optional<SamplingStore> sampling_store_ = store_.open_sampling_store();
  std::vector<std::string> names_;
  Index channel_count_;
  int label_count_;
  mutable std::atomic<double> reading_seconds_ = 0;
  fs::path previous_stage_directory_;
  mutable std::atomic<Index> remaining_cache_bytes_;
  mutable std::vector<Entry> entries_;
};

}  // namespace nnunet
