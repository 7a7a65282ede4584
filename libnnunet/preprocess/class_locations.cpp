#include "preprocess/class_locations.h"

#include "base/random.h"

namespace nnunet {
namespace {

// Stratified sampling: divides a target's `voxel_count` voxels, in scan order, into `sample_count` equal
// strata, and selects one random voxel from each.
struct StratifiedSampler {
  Index voxel_count = 0, sample_count = 0, visited_count = 0, next_index = 0;

  void select_next_voxel(Index stratum, Random& random) {
    const auto get_stratum_start = [&](Index i) {
      return i * (voxel_count / sample_count) + i * (voxel_count % sample_count) / sample_count;
    };
    next_index = stratum < sample_count
                     ? get_stratum_start(stratum) +
                           random.uniform_int(get_stratum_start(stratum + 1) - get_stratum_start(stratum))
                     : voxel_count;
  }
};

}  // namespace

std::vector<ClassLocations> sample_class_locations(const Mask& mask, const LabelScheme& labels) {
  std::vector<ClassLocations> locations;
  locations.reserve(labels.targets.size() + 1);
  for (const Target& target : labels.targets) locations.push_back({target});
  if (labels.ignore_label) {
    Target& annotated_target = locations.emplace_back(ClassLocations{{.is_tuple = true}}).target;
    for (int label = kOutsideLabel; label < labels.label_count; ++label)
      annotated_target.labels.push_back(label);
  }
  std::vector<std::vector<std::size_t>> targets_by_label(labels.declared_values.size() +
                                                         1);  // indexed by label + 1
  for (std::size_t t = 0; t < locations.size(); ++t) {
    for (const int label : locations[t].target.labels) targets_by_label[label + 1].push_back(t);
  }

  std::vector<StratifiedSampler> samplers(locations.size());
  for_each_run(mask.values, [&](Label label, Index begin, Index end) {
    if (label < kOutsideLabel || label >= std::ssize(labels.declared_values))
      fail("the mask has label {}, but dataset.json allows 0 to {}", label,
           labels.declared_values.size() - 1);
    for (const std::size_t t : targets_by_label[label + 1]) samplers[t].voxel_count += end - begin;
  });
  Random random{1234};
  for (StratifiedSampler& sampler : samplers) {
    sampler.sample_count =
        std::max(std::min<Index>(sampler.voxel_count, 10'000), ceil_div(sampler.voxel_count, 100));
    sampler.select_next_voxel(0, random);
  }
  for_each_run(mask.values, [&](Label label, Index begin, Index end) {
    for (const std::size_t t : targets_by_label[label + 1]) {
      StratifiedSampler& sampler = samplers[t];
      for (; sampler.next_index < sampler.visited_count + end - begin;
           sampler.select_next_voxel(std::ssize(locations[t].voxels), random)) {
        locations[t].voxels.push_back(
            to_voxel_coordinates(begin + sampler.next_index - sampler.visited_count, mask.shape));
      }
      sampler.visited_count += end - begin;
    }
  });
  return locations;
}

}  // namespace nnunet
