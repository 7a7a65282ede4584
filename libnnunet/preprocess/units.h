// Checks that a scan's intensities are in the units that a model was trained on, and converts PET to SUV.
#pragma once

#include "planning/plans.h"

namespace nnunet {

// Converts the channels of `scan` that are PET DICOM to body-weight SUV, if the model was trained on SUV.
// Unless `trust_intensities` is set, throws if a channel is clearly in other units than the training data and
// its normalisation scheme does not remove the difference.
void match_training_units(Scan& scan, const Plans& plans, const Configuration& configuration,
                          std::span<const std::string> channel_names, bool trust_intensities);

}  // namespace nnunet
