// Per-class voxel counts of the preprocessed cases, and the stratified splits and sampling weights computed
// from them.
#pragma once

#include "dataset/splits.h"
#include "planning/recipe.h"
#include "preprocess/store.h"

namespace nnunet {

// Maps each case name to the voxel count of each foreground class or region.
using ClassVoxelCounts = std::map<std::string, std::vector<Index>>;

ClassVoxelCounts count_class_voxels(const Context& context, const CaseStore& store,
                                    const LabelScheme& labels);

// Makes five folds. Cases with the same match of `settings.group_by` stay in one fold. With
// `settings.stratify`, the cases of each class are distributed evenly. A group with a case in `existing`
// stays in that case's fold.
std::vector<Split> make_balanced_splits(const ClassVoxelCounts& voxel_counts, const SplitSettings& settings,
                                        std::span<const Split> existing_splits = {});

// Returns a sampling weight for each of `cases`. Every class gets the same total weight, divided equally
// among the cases that contain it. Cases without foreground count as one more class.
std::vector<double> compute_class_sampling_weights(const ClassVoxelCounts& voxel_counts,
                                                   std::span<const std::string> cases);

}  // namespace nnunet
