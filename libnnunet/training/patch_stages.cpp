#include "training/patch_stages.h"

#include <algorithm>

namespace nnunet {

std::vector<Shape> list_stage_patch_sizes(const Configuration& configuration) {
  const Shape unit = get_shape_divisor(configuration.architecture), full_size = configuration.patch_size;
  std::vector<Shape> sizes{unit};
  while (sizes.back() != full_size) {
    Shape size = sizes.back();
    const int axis =
        std::ranges::min({0, 1, 2}, {}, [&](int i) { return std::pair(size[i] == full_size[i], size[i]); });
    size[axis] += unit[axis];
    sizes.push_back(size);
  }
  return sizes;
}

int StageSchedule::get_stage(int epoch, double budget_fraction) const {
  const Index effective_epoch = std::min<Index>(
      std::max<Index>(epoch, static_cast<Index>(budget_fraction * epoch_count)), epoch_count - 1);
  return static_cast<int>(effective_epoch * stage_count / epoch_count);
}

int StageSchedule::get_first_epoch(int stage) const {
  return static_cast<int>(ceil_div(Index{stage} * epoch_count, Index{stage_count}));
}

}  // namespace nnunet
