// The data loader that augments on the GPU, implemented in augment/cuda.
#pragma once

#include "augment/loader.h"

namespace nnunet {

std::unique_ptr<BatchLoader> make_gpu_loader(const TrainingSet& training_set, const BatchConfig& config,
                                             const LoaderOptions& options);

}  // namespace nnunet
