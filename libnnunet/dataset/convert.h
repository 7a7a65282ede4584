// Converts Medical Segmentation Decathlon and nnU-Net v1 tasks to datasets in nnUNet_raw.
#pragma once

#include "dataset/workspace.h"

namespace nnunet {

// Converts a Medical Segmentation Decathlon directory such as Task04_Hippocampus, and returns the new
// dataset's name. `id` defaults to the number in the directory's name.
std::string convert_decathlon_task(const Context& context, const Workspace& workspace,
                                   const fs::path& task_directory, std::optional<int> id);

// Converts an nnU-Net v1 task directory, whose file names already have channel suffixes.
void convert_v1_task(const Context& context, const Workspace& workspace, const fs::path& task_directory,
                     const std::string& dataset_name);

}  // namespace nnunet
