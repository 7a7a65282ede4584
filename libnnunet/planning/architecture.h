// Reads and writes the architecture that plans specify.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "architectures/registry.h"
#include "tensor/volume.h"

namespace nnunet {

// Returns the product of all strides per axis. The patch size must be a multiple of it.
Shape get_shape_divisor(const Architecture& architecture);

// Parses a configuration's "architecture", or the equivalent keys of the older plans format.
Architecture read_architecture(const nlohmann::ordered_json& configuration);
nlohmann::ordered_json to_json(const Architecture& architecture);

// Returns the last `dimensions` entries of `values`. Plans omit the z entry of 2D configurations.
template <class T>
std::vector<T> get_last_axes(const std::array<T, 3>& values, int dimension_count) {
  return {values.end() - dimension_count, values.end()};
}

}  // namespace nnunet
