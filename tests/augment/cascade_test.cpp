#include "augment/patch_params.h"
#include "helpers/helpers.h"

namespace nnunet {
namespace {

TEST(CascadeAugmentation, RemovesAComponentOfEachLabelWithProbabilityOneHalf) {
  const PatchConfig config{.patch_size = {8, 8, 8},
                           .previous_stage_label_count = 2,
                           .augmentation = {.cascade_removal_probability = 1}};
  Random random{1};
  std::array<int, 3> patches_by_removal_count{};
  for (int i = 0; i < 4000; ++i)
    ++patches_by_removal_count.at(sample_augmentation(config, random).morphology.size());
  EXPECT_NEAR(patches_by_removal_count[0], 1000, 120);
  EXPECT_NEAR(patches_by_removal_count[1], 2000, 120);
  EXPECT_NEAR(patches_by_removal_count[2], 1000, 120);
}

}  // namespace
}  // namespace nnunet
