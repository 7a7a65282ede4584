// nnU-Net's PlainConvUNet and ResidualEncoderUNet, with the parameter names of their checkpoints.
#pragma once

#include <nnunet/architecture.h>

namespace nnunet {

void build_plain_unet(GraphBuilder& builder, const Architecture& architecture,
                      std::int64_t output_channel_count);
void build_residual_unet(GraphBuilder& builder, const Architecture& architecture,
                         std::int64_t output_channel_count);

}  // namespace nnunet
