// Converts a trained model of nnU-Net v1, whose network is the default trainer's generic U-Net.
#pragma once

#include "platform/files.h"
#include "runtime/context.h"

namespace nnunet {

struct V1ModelOptions {
  fs::path directory;              // holds plans.pkl and the folds' directories
  std::vector<std::string> folds;  // empty: all folds that have `checkpoint`
  std::string checkpoint = "model_final_checkpoint";
  fs::path dataset_file;  // names the labels, which v1 models do not; may be empty
  bool trust_trainer = false;
};

void convert_v1_model(const Context& context, const V1ModelOptions& options,
                      const fs::path& output_directory);

}  // namespace nnunet
