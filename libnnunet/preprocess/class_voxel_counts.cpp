#include "preprocess/class_voxel_counts.h"

#include <numeric>
#include <regex>

#include "base/random.h"
#include "runtime/parallel.h"

namespace nnunet {
namespace {

constexpr std::size_t kFoldCount = 5;

// Returns one entry per class, 1 if the case contains it and 0 otherwise. An extra last entry is 1 if the
// case has no foreground.
std::vector<double> compute_class_presence(const std::vector<Index>& case_voxel_counts) {
  std::vector<double> is_present(case_voxel_counts.size());
  std::ranges::transform(case_voxel_counts, is_present.begin(),
                         [](Index class_voxel_count) { return class_voxel_count > 0 ? 1 : 0; });
  is_present.push_back(std::ranges::max(case_voxel_counts) == 0 ? 1 : 0);
  return is_present;
}

struct CaseGroup {
  std::vector<std::string> cases;
  // Cases per entry of `compute_class_presence` (only if stratified), followed by the total case count.
  std::vector<double> case_counts;

  void merge(const CaseGroup& other) {
    cases.append_range(other.cases);
    case_counts.resize(other.case_counts.size());
    std::ranges::transform(case_counts, other.case_counts, case_counts.begin(), std::plus());
  }
};

std::vector<CaseGroup> make_shuffled_groups(const ClassVoxelCounts& voxel_counts,
                                            const SplitSettings& settings) {
  const std::regex pattern =
      with_error_context("splits.group_by", [&] { return std::regex(settings.group_by); });
  std::map<std::string, CaseGroup> groups;
  for (const auto& [name, case_voxel_counts] : voxel_counts) {
    std::smatch match;
    require(std::regex_search(name, match, pattern), "splits.group_by {:?} does not match the case name {}",
            settings.group_by, name);
    CaseGroup case_group{
        {name}, settings.stratify ? compute_class_presence(case_voxel_counts) : std::vector<double>()};
    case_group.case_counts.push_back(1);
    groups[settings.group_by.empty() ? name : match.str(match.size() > 1 ? 1 : 0)].merge(case_group);
  }
  require(groups.size() >= kFoldCount, "five folds need at least 5 groups of cases, but there are {}",
          groups.size());
  std::vector<CaseGroup> shuffled_groups(groups.size());
  auto it = groups.begin();
  for (const Index index : compute_numpy_permutation(12345, std::ssize(groups)))
    shuffled_groups[index] = (it++)->second;
  return shuffled_groups;
}

}  // namespace

ClassVoxelCounts count_class_voxels(const Context& context, const CaseStore& store,
                                    const LabelScheme& labels) {
  const std::vector<std::string> names = store.list_case_names();
  ClassVoxelCounts voxel_counts;
  Index max_voxel_count = 0;
  for (const std::string& name : names) {
    voxel_counts[name].resize(labels.targets.size());
    max_voxel_count = std::max(max_voxel_count, compute_voxel_count(store.read_shape(name)));
  }
  for_each_case(context, "Counting voxels", names, 2 * max_voxel_count, [&](Index i) {
    std::map<Label, Index> label_voxel_counts;
    for_each_run(store.read_mask(names[i]).values,
                 [&](Label label, Index begin, Index end) { label_voxel_counts[label] += end - begin; });
    for (std::size_t t = 0; t < labels.targets.size(); ++t) {
      for (const int label : labels.targets[t].labels)
        voxel_counts.at(names[i])[t] += label_voxel_counts[static_cast<Label>(label)];
    }
  });
  return voxel_counts;
}

// Greedy assignment. The overlap of two groups is the dot product of their case counts, each divided by the
// dataset's total. Groups are taken in descending order of overlap with themselves, and each is assigned to
// the fold with which it overlaps least.
std::vector<Split> make_balanced_splits(const ClassVoxelCounts& voxel_counts, const SplitSettings& settings,
                                        std::span<const Split> existing_splits) {
  std::vector<CaseGroup> groups = make_shuffled_groups(voxel_counts, settings);
  CaseGroup dataset_group;
  for (const CaseGroup& group : groups) dataset_group.merge(group);
  const auto compute_overlap = [&](const CaseGroup& a, const CaseGroup& b) {
    double sum = 0;
    for (std::size_t i = 0; i < a.case_counts.size(); ++i)
      sum += a.case_counts[i] * b.case_counts[i] / std::pow(std::max(dataset_group.case_counts[i], 1.0), 2);
    return sum;
  };
  std::ranges::stable_sort(groups, std::greater(),
                           [&](const CaseGroup& group) { return compute_overlap(group, group); });
  std::vector<CaseGroup> folds(kFoldCount,
                               {.case_counts = std::vector<double>(dataset_group.case_counts.size())});
  std::map<std::string, std::size_t> existing_folds;
  for (std::size_t fold = 0; fold < std::min(existing_splits.size(), kFoldCount); ++fold) {
    for (const std::string& name : existing_splits[fold].validation) existing_folds[name] = fold;
  }
  std::erase_if(groups, [&](const CaseGroup& group) {
    const auto assigned_case = std::ranges::find_if(
        group.cases, [&](const std::string& name) { return existing_folds.contains(name); });
    if (assigned_case != group.cases.end()) folds[existing_folds[*assigned_case]].merge(group);
    return assigned_case != group.cases.end();
  });
  for (const CaseGroup& group : groups)
    std::ranges::min_element(folds, {}, [&](const CaseGroup& fold) {
      return compute_overlap(fold, group);
    })->merge(group);
  std::vector<Split> splits;
  std::ranges::sort(dataset_group.cases);
  for (CaseGroup& fold : folds) {
    std::ranges::sort(fold.cases);
    Split& split = splits.emplace_back(Split{{}, fold.cases});
    std::ranges::set_difference(dataset_group.cases, fold.cases, std::back_inserter(split.train));
  }
  return splits;
}

std::vector<double> compute_class_sampling_weights(const ClassVoxelCounts& voxel_counts,
                                                   std::span<const std::string> cases) {
  CaseGroup dataset_group;
  for (const std::string& name : cases)
    dataset_group.merge({{}, compute_class_presence(voxel_counts.at(name))});
  std::vector<double> weights;
  for (const std::string& name : cases) {
    const std::vector<double> class_presence = compute_class_presence(voxel_counts.at(name));
    weights.push_back(std::transform_reduce(
        class_presence.begin(), class_presence.end(), dataset_group.case_counts.begin(), 0.0, std::plus(),
        [](double is_present, double case_count) { return is_present / std::max(case_count, 1.0); }));
  }
  return weights;
}

}  // namespace nnunet
