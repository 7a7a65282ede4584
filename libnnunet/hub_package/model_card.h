// The README.md of a hub repository.
#pragma once

#include "hub_package/metadata.h"

namespace nnunet {

// `model_info` is the content of model_info.json.
std::string make_model_card(const PackageMetadata& metadata, const DatasetDescription& description,
                            const Json& model_info);

}  // namespace nnunet
