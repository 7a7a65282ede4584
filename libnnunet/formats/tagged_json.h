// nnU-Net 2.9's replacement for pickles: JSON in which an object with the key "$type" encodes a Python type.
#pragma once

#include "formats/object_store.h"

namespace nnunet {

// The objects are those that a pickle of the same data decodes to, except that NumPy values become numbers
// and nested lists, and that a tensor is a `Kind::persistent` whose `text` is its name. Also parses plain
// JSON.
const PickleValue& parse_tagged_json(std::string_view text, ObjectStore& store);

// `get_tensor_name` returns nullopt for an object that is not a tensor. `path` is the object's keys and
// indices, joined by slashes. Throws for an object that the format cannot hold.
using TensorNamer =
    std::function<std::optional<std::string>(const PickleValue& object, const std::string& path)>;
std::string format_tagged_json(const PickleValue& root, const TensorNamer& get_tensor_name);

}  // namespace nnunet
