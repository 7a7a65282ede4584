// Synthetic datasets for the demo, tests and benchmarks. Each case has two ellipsoids of different intensity
// on a noisy background.
#pragma once

#include "dataset/description.h"

namespace nnunet {

struct PhantomOptions {
  int case_count = 20;
  int test_case_count = 4;  // in imagesTs and labelsTs
  Shape shape{24, 32, 32};
  Spacing spacing{1.5, 1, 1};
  double relative_variation = 0.1;  // maximum relative deviation of each case's shape and spacing
  int channel_count = 1;
  std::string channel_name = "MRI";
  std::string file_extension = ".nii.gz";
  bool use_regions = false;
  bool use_ignore_label = false;  // every fourth slice of a training case gets the ignore label
  std::uint64_t seed = 1;
};

struct Phantom {
  Scan scan;
  Mask mask;
};

Phantom make_phantom(const PhantomOptions& options, int index);
void write_phantom_dataset(const fs::path& directory, const PhantomOptions& options);

}  // namespace nnunet
