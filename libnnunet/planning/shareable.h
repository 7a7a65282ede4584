// Removes training case names and paths from dataset.json and recipes, so that they can be distributed with a
// model.
#pragma once

#include "formats/json.h"

namespace nnunet {

// Returns dataset.json without its case lists. An unknown key is kept only if its value is a scalar that is
// not a path.
Json make_shareable_dataset_json(const Json& dataset_json);

// A resolved recipe without `data.weights`, which is keyed by case name.
Json make_shareable_recipe_json(Json recipe_json);

}  // namespace nnunet
