// Ensembles models by averaging their saved probabilities.
#pragma once

#include "dataset/description.h"
#include "dataset/labels.h"

namespace nnunet {

struct EnsembleMember {
  fs::path metadata_directory;                    // contains the model's dataset.json and plans.json
  std::vector<fs::path> probability_directories;  // contain the model's probabilities and properties files
};

void ensemble_predictions(const Context& context, std::span<const EnsembleMember> members,
                          const fs::path& output_directory, bool save_probabilities, bool overwrite = false);

// The shape of the array in a case's .npz file: (class, z, y, x) in the reader's axis order.
std::vector<Index> get_probability_shape(const LabelScheme& labels, const ImageGeometry& image_geometry);

}  // namespace nnunet
