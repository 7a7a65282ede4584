// The parsed and validated content of dataset.json.
#pragma once

#include "dataset/labels.h"
#include "formats/json.h"

namespace nnunet {

struct DatasetDescription {
  Json json;  // in nnU-Net v2's layout, even if the file had the Decathlon or v1 layout
  std::vector<std::string> channel_names;
  LabelScheme labels;
  std::string file_extension;

  explicit DatasetDescription(Json description);
  static DatasetDescription read(const fs::path& file);

  Index get_channel_count() const { return std::ssize(channel_names); }
  ImageReader get_reader() const;
};

}  // namespace nnunet
