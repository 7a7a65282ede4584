// nnU-Net 2.9's fg_sampling directory: the class locations of all cases of one preprocessed configuration, in
// compressed sparse row form.
#pragma once

#include <map>

#include "preprocess/class_locations.h"

namespace nnunet {

inline constexpr const char* kSamplingStoreName = "fg_sampling";

// Thread-safe.
class SamplingStore {
 public:
  static bool is_complete(const fs::path& directory) { return fs::exists(directory / "meta.json"); }
  explicit SamplingStore(fs::path directory);

  // Lists only the classes that occur in the case. Throws unless the store has the case with this `shape`.
  std::vector<ClassLocations> read_locations(const std::string& name, const Shape& shape) const;
  Index get_location_count() const { return location_count_; }  // of all cases

 private:
  fs::path directory_;
  std::map<std::string, Index> rows_by_name_;
  std::vector<Target> targets_;
  Index location_count_ = 0;
  Buffer<Index> first_runs_, target_indices_, run_lengths_, first_locations_, shapes_;
};

struct SampledCase {
  Shape shape{};
  std::vector<ClassLocations> locations;  // of the same targets in every case, with voxels in scan order
};

// Calls `sample_case` for each index of `names`, in parallel. `directory` is replaced once all have
// succeeded.
void write_sampling_store(const Context& context, const fs::path& directory,
                          std::span<const std::string> names, Index bytes_per_case,
                          const std::function<SampledCase(Index)>& sample_case);

}  // namespace nnunet
