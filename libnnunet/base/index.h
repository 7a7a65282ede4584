// Index, the project's signed integer type for sizes and indices, and ranges of it.
#pragma once

#include <cstdint>

namespace nnunet {

using Index = std::int64_t;

constexpr Index ceil_div(Index value, Index divisor) { return (value + divisor - 1) / divisor; }
constexpr Index round_up(Index value, Index multiple) { return ceil_div(value, multiple) * multiple; }

struct Range {
  Index begin = 0, end = 0;

  Index size() const { return end - begin; }
  // Splits [0, count) into `part_count` nearly equal ranges, and returns the one at `part_index`.
  static Range get_partition(Index count, Index part_count, Index part_index) {
    return {count * part_index / part_count, count * (part_index + 1) / part_count};
  }
};

}  // namespace nnunet
