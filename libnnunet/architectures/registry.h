// The registry of architectures, which builds a graph from the plans' description of a network.
#pragma once

#include <nnunet/architecture.h>

#include "graph/graph.h"

namespace nnunet {

inline constexpr const char *kPlainUNet = "PlainConvUNet", *kResidualUNet = "ResidualEncoderUNet";

// Throws if `class_name` is not registered.
std::map<std::string, double> get_default_arguments(const std::string& class_name);

Graph build_network(const Architecture& architecture, Index input_channel_count, Index output_channel_count,
                    const Shape& patch_size);

}  // namespace nnunet
