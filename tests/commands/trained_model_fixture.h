// A fixture that trains a small model on phantoms, for tests of the commands that need a model.
#pragma once

#include "commands/shell.h"

namespace nnunet {

class TrainedModelFixture : public Shell {
 protected:
  // Trains fold 0 for 40 iterations, enough for predicted masks to contain every label, and creates the
  // symlink "model" to the model directory.
  void train_model(const PhantomOptions& phantom_options = {.case_count = 5, .test_case_count = 2},
                   const Json& dataset_keys = Json::object()) {
    prepare_phantoms(directory.get_workspace(), phantom_options, dataset_keys);
    const std::string configuration = phantom_options.shape[0] == 1 ? "2d" : "3d_fullres";
    model_directory = directory.get_workspace().results_directory / kPhantomDatasetName /
                      ModelName{configuration}.get_directory_name();
    ASSERT_COMMAND_SUCCEEDS(
        "nnunet_train 1 " + configuration +
        " 0 --epochs 1 --iterations 40 --val_iterations 1 --seed 0 --set optimizer.name=adamw");
    fs::create_directory_symlink(model_directory, directory / "model");
  }

  fs::path raw_directory = directory.get_workspace().raw_directory / kPhantomDatasetName, model_directory;
  fs::path scan_file = raw_directory / "imagesTs/phantom_005_0000.nii.gz";
};

}  // namespace nnunet
