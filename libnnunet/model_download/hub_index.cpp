#include "model_download/hub_index.h"

#include <fmt/ranges.h>

#include <set>

#include "base/text.h"
#include "dataset/splits.h"
#include "dataset/workspace.h"

namespace nnunet {
namespace {

constexpr int kSchemaVersion = 2;

bool is_safe_name(std::string_view name) {
  return !name.empty() && name.size() <= 200 && !name.starts_with('.') &&
         std::ranges::all_of(name, [](unsigned char character) {
           return std::isalnum(character) != 0 ||
                  std::string_view("._-").contains(static_cast<char>(character));
         });
}

std::string validate_name(std::string name) {
  require(is_safe_name(name),
          "the hub index has the name {:.200?}; expected letters, digits, '.', '_' and '-'", name);
  return name;
}

std::string get_text(const Json& object, const std::string& key) {
  return get_json_field<std::string>(object, key, "");
}

// Returns the strings anywhere in `object[key]`.
std::vector<std::string> list_texts(const Json& object, const std::string& key) {
  std::vector<std::string> texts;
  for (const Json& value : get_json_field(object, key, Json::object()).flatten()) {
    if (value.is_string()) texts.push_back(value);
  }
  return texts;
}

bool contains_substring(std::span<const std::string> texts, const std::string& substring) {
  return substring.empty() || std::ranges::any_of(texts, [&](const std::string& text) {
           return to_lower_case(text).contains(to_lower_case(substring));
         });
}

// Puts a space before each word, so that a substring search finds only the starts of words.
std::string separate_words(const std::string& text) {
  std::string words = " " + to_lower_case(text);
  std::ranges::replace_if(
      words, [](unsigned char byte) { return byte < 128 && std::isalnum(byte) == 0; }, ' ');
  return words;
}

std::string match_variant(const Json& record, const std::string& requested_name) {
  const std::vector<std::string> names = list_json_keys(get_json_member(record, "variants"));
  if (std::ranges::contains(names, requested_name)) return requested_name;
  std::vector<std::string> matches;
  std::ranges::copy_if(names, std::back_inserter(matches), [&](const std::string& name) {
    return contains_substring({&name, 1}, requested_name);
  });
  require(matches.size() == 1, "{:?} matches {} variants of {}; expected one of {}", requested_name,
          matches.size(), get_text(record, "repo_id"), names);
  return matches[0];
}

}  // namespace

std::string validate_repository(std::string repository) {
  const std::size_t slash_offset = repository.find('/');
  require(slash_offset != std::string::npos && is_safe_name(repository.substr(0, slash_offset)) &&
              is_safe_name(repository.substr(slash_offset + 1)) && !repository.contains("--"),
          "the repository {:.200?} is not of the form OWNER/NAME", repository);
  return repository;
}

std::string validate_commit_hash(std::string revision) {
  require(revision.size() == 40 && revision.find_first_not_of("0123456789abcdef") == std::string::npos,
          "the revision {:.200?} is not a commit hash of 40 hexadecimal digits", revision);
  return revision;
}

HubIndex::HubIndex(Json json) : json_(std::move(json)) {
  const int version = get_json_field<int>(json_, "schema_version");
  require(version <= kSchemaVersion,
          "the hub index has schema version {}; this release reads versions up to {}", version,
          kSchemaVersion);
  require(get_json_member(json_, "models").is_array() && get_json_member(json_, "datasets").is_object(),
          "the hub index must have a list \"models\" and an object \"datasets\"");
}

const Json& HubIndex::get_record(const std::string& repository) const {
  for (const Json& record : json_["models"]) {
    if (get_text(record, "repo_id") == repository) return record;
  }
  fail("the hub has no model {:?}; nnunet_hub search lists them", repository);
}

const Json& HubIndex::get_dataset(const Json& record) const {
  return get_json_member(json_["datasets"], get_text(record, "dataset"));
}

std::string HubIndex::find_dataset(const std::string& name) const {
  const std::string key = to_lower_case(name);
  for (const auto& [dataset, description] : json_["datasets"].items()) {
    if (get_text(description, "short_name") == key) return dataset;
  }
  const std::optional<int> number = parse_integer(key.starts_with("dataset") ? key.substr(7) : key);
  std::set<std::string> matches;
  for (const Json& record : json_["models"]) {
    const std::string dataset = get_text(record, "nnunet_dataset");
    if (get_text(record, "tier") == "official" &&
        (to_lower_case(dataset) == key || (number && parse_dataset_id(dataset) == number)))
      matches.insert(get_text(record, "dataset"));
  }
  if (matches.empty())
    fail("the hub has no dataset {:?}; {}", name, format_suggestion(key, list_json_keys(json_["datasets"])));
  require(matches.size() == 1, "{:?} is ambiguous in the hub; use one of the short names {}", name,
          fmt::join(matches, ", "));
  return *matches.begin();
}

HubModel HubIndex::resolve_model(const HubSelection& selection) const {
  const bool is_repository = selection.name.contains('/');
  const Json& record =
      get_record(is_repository ? selection.name
                               : get_json_member(json_["datasets"][find_dataset(selection.name)], "models")
                                     .at(0)
                                     .get<std::string>());
  const std::string default_variant = get_text(record, is_repository ? "default_variant" : "best_variant");
  HubModel model{
      validate_repository(get_text(record, "repo_id")),
      validate_commit_hash(selection.revision.empty() ? get_text(record, "revision") : selection.revision),
      validate_name(get_text(record, "nnunet_dataset")),
      validate_name(match_variant(record, selection.variant.empty() ? default_variant : selection.variant))};
  std::ranges::transform(selection.folds, std::back_inserter(model.folds), parse_fold_name);
  if (model.folds.empty())
    model.folds = get_json_field(record["variants"][model.variant], "has_fold_all", false)
                      ? std::vector<std::string>{"all"}
                      : parse_fold_list("0-4");
  return model;
}

Json HubIndex::describe_model(const HubModel& model) const {
  const Json& record = get_record(model.repository);
  return {{"model", record},
          {"variant", model.variant},
          {"folds", model.folds},
          {"dataset", get_dataset(record)}};
}

Json HubIndex::search_models(const HubQuery& query) const {
  Json summaries = Json::array();
  for (const Json& record : json_["models"]) {
    const Json& dataset = get_dataset(record);
    const std::vector<std::string> labels = list_texts(dataset, "labels"),
                                   channels = list_texts(dataset, "channel_names");
    const std::set<std::string> modalities(std::from_range, list_texts(dataset, "imaging_modality"));
    const std::string license = get_text(record, "weights_license");
    const std::string words = separate_words(fmt::format(
        "{} {} {} {} {} {}", get_text(dataset, "short_name"),
        get_text(get_json_field(dataset, "source", Json::object()), "name"), get_text(dataset, "description"),
        fmt::join(labels, " "), fmt::join(channels, " "), fmt::join(modalities, " ")));
    const bool has_modality = std::ranges::contains(modalities, to_lower_case(query.modality), to_lower_case);
    if (!std::ranges::all_of(query.words,
                             [&](const std::string& word) { return words.contains(separate_words(word)); }) ||
        !contains_substring(labels, query.label) || !contains_substring(channels, query.channel) ||
        !contains_substring({&license, 1}, query.license) || (!query.modality.empty() && !has_modality) ||
        (query.is_commercial && contains_substring({&license, 1}, "-nc")))
      continue;
    summaries.push_back({{"model", get_text(record, "repo_id")},
                         {"short_name", get_text(dataset, "short_name")},
                         {"tier", get_text(record, "tier")},
                         {"modality", fmt::format("{}", fmt::join(modalities, "+"))},
                         {"labels", labels},
                         {"channels", channels},
                         {"cv_dice", get_json_field(record, "cv_dice", Json())},
                         {"best_variant", get_text(record, "best_variant")},
                         {"weights_license", license}});
  }
  return summaries;
}

}  // namespace nnunet
