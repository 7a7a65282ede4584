// Which trainer names are known to build the network that the plans describe.
#pragma once

#include <string_view>

namespace nnunet {

// True for "nnUNetTrainer" followed only by parts that change the schedule, the augmentation, the loss or the
// optimiser. Any other trainer may override the network in ways that its tensors do not show.
bool is_known_trainer(std::string_view name);

}  // namespace nnunet
