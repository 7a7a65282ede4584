#include "planning/plan_edits.h"

#include "planning/plans.h"

namespace nnunet {
namespace {

// Compares JSON values, ignoring key order and relative differences of up to 1e-6, because nnU-Net's planner
// rounds differently. A null pointer represents a missing key.
bool is_equivalent(const Json* a, const Json* b) {
  if (a == nullptr || b == nullptr) return a == b;
  if (a->is_number() && b->is_number()) {
    const double a_value = a->get<double>(), b_value = b->get<double>();
    return std::abs(a_value - b_value) <= 1e-6 * std::abs(a_value) ||
           (std::isnan(a_value) && std::isnan(b_value));
  }
  if (!a->is_structured() || a->type() != b->type() || a->size() != b->size()) return *a == *b;
  if (a->is_array())
    return std::ranges::equal(*a, *b, [](const Json& x, const Json& y) { return is_equivalent(&x, &y); });
  return std::ranges::all_of(list_json_keys(*a), [&](const std::string& key) {
    return b->contains(key) && is_equivalent(&(*a)[key], &(*b)[key]);
  });
}

const Json* find_key(const Json& object, const std::string& key) {
  return object.contains(key) ? &object[key] : nullptr;
}

// Three-way merge of the object at the JSON pointer `path`. On entry, `result` is the generated object.
void merge_object(const Json& base_object, const Json& existing_object, const std::string& path, Json& result,
                  MergedPlans& merged_plans) {
  Json all_keys = base_object;
  all_keys.update(existing_object);
  for (const std::string& key : list_json_keys(all_keys)) {
    const Json *base_value = find_key(base_object, key), *edited_value = find_key(existing_object, key),
               *generated_value = find_key(result, key);
    if (is_equivalent(edited_value, base_value) || is_equivalent(edited_value, generated_value)) continue;
    const std::string pointer = path + "/" + key;
    const auto is_object = [](const Json* value) { return value != nullptr && value->is_object(); };
    // An architecture's entries depend on each other, so it is merged as one value.
    if (is_object(base_value) && is_object(edited_value) && is_object(generated_value) &&
        key != "architecture") {
      merge_object(*base_value, *edited_value, pointer, result[key], merged_plans);
    } else if (!is_equivalent(generated_value, base_value)) {
      merged_plans.conflicts.push_back(pointer);
    } else {
      merged_plans.kept_edits.push_back(pointer);
      if (edited_value == nullptr) {
        result.erase(key);
      } else {
        result[key] = *edited_value;
      }
    }
  }
}

void merge_without_base(const Json& existing_plans, MergedPlans& merged_plans) {
  for (const char* key : {"image_reader_writer", "transpose_forward"}) {
    if (!is_equivalent(find_key(existing_plans, key), find_key(merged_plans.plans, key)))
      merged_plans.conflicts.push_back(fmt::format("/{}", key));
  }
  const Json configurations = get_json_field(existing_plans, "configurations", Json::object());
  for (const auto& [name, configuration] : configurations.items()) {
    const Json* generated_configuration = find_key(merged_plans.plans["configurations"], name);
    if (is_equivalent(&configuration, generated_configuration)) continue;
    const bool is_planned = std::ranges::contains(kStandardConfigurations, name);
    (is_planned ? merged_plans.conflicts : merged_plans.kept_edits).push_back("/configurations/" + name);
    if (!is_planned) merged_plans.plans["configurations"][name] = configuration;
  }
}

}  // namespace

MergedPlans merge_plan_edits(const Json& base_plans, const Json& existing_plans,
                             const Json& generated_plans) {
  MergedPlans merged_plans{generated_plans};
  require(existing_plans.is_object(), "expected a JSON object, not a JSON {}", existing_plans.type_name());
  if (base_plans.is_object()) {
    merge_object(base_plans, existing_plans, "", merged_plans.plans, merged_plans);
  } else {
    merge_without_base(existing_plans, merged_plans);
  }
  return merged_plans;
}

}  // namespace nnunet
