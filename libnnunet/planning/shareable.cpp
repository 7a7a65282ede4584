#include "planning/shareable.h"

#include "image/extensions.h"

namespace nnunet {
namespace {

constexpr std::array<std::string_view, 12> kPublicKeys{
    "channel_names", "modality", "labels",  "regions_class_order", "file_ending", "name", "reference",
    "citation",      "licence",  "license", "description",         kExtraKey};

bool is_path(const std::string& text) {
  return text.starts_with('/') || text.starts_with("~/") || text.starts_with("./") ||
         text.starts_with("../") || text.contains('\\') || !get_image_extension(text).empty();
}

}  // namespace

Json make_shareable_dataset_json(const Json& dataset_json) {
  Json shareable_json = Json::object();
  for (const auto& [key, value] : dataset_json.items()) {
    const bool may_name_cases = value.is_structured() || (value.is_string() && is_path(value));
    if (!may_name_cases || std::ranges::contains(kPublicKeys, key)) shareable_json[key] = value;
  }
  return shareable_json;
}

Json make_shareable_recipe_json(Json recipe_json) {
  if (recipe_json.contains("data") && recipe_json["data"].is_object())
    recipe_json["data"]["weights"] = nullptr;
  return recipe_json;
}

}  // namespace nnunet
