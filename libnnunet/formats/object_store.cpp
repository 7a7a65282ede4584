#include "formats/object_store.h"

namespace nnunet {

using Kind = PickleValue::Kind;

const PickleValue& ObjectStore::add_text(std::string_view text) {
  return add_object({.kind = Kind::text, .text = std::string(text)});
}

const PickleValue& ObjectStore::add_json(const Json& value) {
  if (value.is_null()) return add_object({});
  if (value.is_boolean()) return add_object({.kind = Kind::boolean, .integer = value.get<bool>() ? 1 : 0});
  if (value.is_number_integer()) return add_object({.kind = Kind::integer, .integer = value.get<Index>()});
  if (value.is_number()) return add_object({.kind = Kind::real, .real = value.get<double>()});
  if (value.is_string()) return add_text(value.get_ref<const std::string&>());
  PickleValue container{.kind = value.is_object() ? Kind::dict : Kind::sequence};
  for (const auto& [key, element] : value.items()) {
    if (value.is_object()) container.items.push_back(&add_text(key));
    container.items.push_back(&add_json(element));
  }
  return add_object(std::move(container));
}

const PickleValue& ObjectStore::filter_entries(const PickleValue& dict, const EntryPredicate& should_keep) {
  if (dict.kind != Kind::dict) return add_object(dict);
  PickleValue result{.kind = Kind::dict};
  for (std::size_t i = 0; i + 1 < dict.items.size(); i += 2) {
    if (should_keep(dict.items[i]->text, *dict.items[i + 1]))
      result.items.insert(result.items.end(), {dict.items[i], dict.items[i + 1]});
  }
  return add_object(std::move(result));
}

const PickleValue& ObjectStore::set_entry(const PickleValue& dict, std::string_view key,
                                          const PickleValue& value) {
  PickleValue result = dict;
  for (std::size_t i = 0; i + 1 < result.items.size(); i += 2) {
    if (result.items[i]->text != key) continue;
    result.items[i + 1] = &value;
    return add_object(std::move(result));
  }
  result.items.insert(result.items.end(), {&add_text(key), &value});
  return add_object(std::move(result));
}

}  // namespace nnunet
