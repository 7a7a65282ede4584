// The pipeline of nnunet_run: fingerprints, plans, preprocesses, trains and reports on a dataset directory,
// without any environment variables.
#pragma once

#include "training/train.h"

namespace nnunet {

struct AutoTrainOptions {
  fs::path dataset_directory;  // in nnU-Net's or the Decathlon's layout; never modified
  fs::path output_directory;   // empty: nnunet_NAME in the working directory
  std::string time_budget;     // for the whole pipeline, such as "30m"; empty: the recipe's
  std::string planner = "ExperimentPlanner";
  // If `model.configuration` is empty, 3d_fullres is used if the plans have it, otherwise 2d.
  TrainOptions training{.model = {.trainer = "fast"}};
};

// Writes the symlink `model`, report.html, nnUNet_raw, nnUNet_preprocessed and nnUNet_results to the output
// directory.
void run_auto_train(const Context& context, AutoTrainOptions options);

}  // namespace nnunet
