// A client of nnU-Net's model hub. Its cache has the Hugging Face layout, which nnU-Net also uses.
#pragma once

#include "model_download/hub_index.h"
#include "runtime/context.h"

namespace nnunet {

struct Hub {
  std::string endpoint = "https://huggingface.co";
  std::string registry = "MIC-DKFZ/nnUNet_hub";  // the dataset repository that holds index.json
  fs::path cache_directory;
  bool is_offline = false;

  // Reads HF_ENDPOINT, HF_HUB_OFFLINE, nnUNet_hub_registry and nnUNet_hub_cache.
  static Hub from_environment();

  // Returns the current index, or the cached one if that cannot be downloaded.
  HubIndex load_index(const Context& context) const;

  // Downloads the files of `model` that are not cached, and returns its model directory.
  fs::path download_model(const Context& context, const HubModel& model) const;

  // The same, but copies the files to `output_directory` and returns the model directory in it.
  fs::path copy_model(const Context& context, const HubModel& model, const fs::path& output_directory,
                      bool overwrite) const;

  // Removes the cached repositories. Other files in `cache_directory` stay.
  void clear_cache() const;
};

}  // namespace nnunet
