// Reads YAML settings: the presets compiled in from plans/, and users' files in the same format.
#pragma once

#include "formats/json.h"

namespace nnunet {

Json parse_yaml(const std::string& text);

// Lists the built-in presets of a `kind`, which is a subdirectory of plans/, such as "planners".
std::vector<std::string> list_preset_names(const std::string& kind);

// Reads a preset or a YAML file, without resolving "inherits_from".
Json read_preset(const std::string& kind, const std::string& name_or_file);

// Reads a preset or a YAML file and merges it over its "inherits_from" chain, which ends at the preset
// `root`.
Json resolve_preset(const std::string& kind, const std::string& root, const std::string& name_or_file);

// Recursively merges `changes` into `settings`. Throws for a key that `settings` does not have.
void merge_settings(Json& settings, const Json& changes);

}  // namespace nnunet
