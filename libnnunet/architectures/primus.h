// Primus V3: a convolutional tokenizer, a transformer over 8x8x8 tokens, and a light decoder.
#pragma once

#include <nnunet/architecture.h>

#include <optional>

namespace nnunet {

inline constexpr const char* kPrimus = "PrimusV3";

// `size` is "S", "B", "M" or "L".
Architecture make_primus_architecture(const std::string& size);

// Sets each argument that a checkpoint's tensor shapes determine, which is all but the head count and the
// drop rate.
void infer_primus_sizes(
    Architecture& architecture,
    const std::function<std::optional<std::vector<std::int64_t>>(const std::string& name)>&
        find_tensor_shape);

void build_primus(GraphBuilder& builder, const Architecture& architecture, std::int64_t output_channel_count);

}  // namespace nnunet
