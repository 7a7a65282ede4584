// Identifies checkpoint tensors that belong to output heads, whose results no other layer consumes.
#pragma once

#include <string_view>

namespace nnunet {

// True for names such as "decoder.seg_layers.5.weight" and "classification_head.0.bias". False for the stages
// of the encoder and the decoder, and for any module that could lie between the input and the logits.
bool is_head_tensor(std::string_view name);

}  // namespace nnunet
