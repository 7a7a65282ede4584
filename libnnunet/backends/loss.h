// The Dice plus cross-entropy loss of one network output, and its gradient, on the CPU.
#pragma once

#include <algorithm>

#include "graph/training_settings.h"
#include "labels/label_scheme.h"
#include "runtime/communicator.h"

namespace nnunet {

// This rank's part of a batch that is distributed over several ranks.
struct BatchShard {
  const Communicator* communicator = &Communicator::get_single_process();
  // The index of this rank's first sample in the global batch, and the sample count of all other ranks.
  Index first_sample = 0, remote_sample_count = 0;

  bool is_distributed() const { return communicator->rank_count > 1; }
};

struct Loss {
  LossSettings settings;
  LabelScheme labels;
  bool batch_dice = false;  // one Dice over the batch, instead of the mean of each sample's Dice
  BatchShard shard{};       // the loss covers the global batch
};

// Returns the loss. `logits` are (sample, class, voxel) and `targets` are (sample, voxel). Overwrites
// `logits`: if `gradient_weight` is set, with the gradient of `gradient_weight` * loss.
double compute_loss(const Loss& loss, Index batch_size, Index voxel_count, float* logits,
                    const Label* targets, std::optional<double> gradient_weight);

// Nearest-neighbour downsampling: takes the label at the centre of each `downsample_factor` window.
void downsample_labels(const Label* labels, Index batch_size, const Shape& shape,
                       const Shape& downsample_factor, Label* destination);

}  // namespace nnunet
