// Trains and validates one fold, data-parallel over all of the context's ranks.
#pragma once

#include "training/train.h"

namespace nnunet {

void train_fold(const Context& context, const Workspace& workspace, const TrainOptions& options);

}  // namespace nnunet
