#include "hub_package/metadata.h"

#include <fmt/ranges.h>

#include <regex>

#include "planning/presets.h"

namespace nnunet {
namespace {

constexpr auto kModalities =
    std::to_array<std::string_view>({"CT", "MRI", "PET", "SPECT", "US", "X-ray", "micro-CT",
                                     "light microscopy", "EM", "photo", "derived", "unknown"});

bool has_custom_plans(const std::string& variant) {
  return !std::regex_search(variant, std::regex("__nnUNet(ResEncUNet(M|L|XL))?Plans__"));
}

// A JSON string is also a quoted YAML scalar.
std::string quote_text(const std::string& text) { return Json(text).dump(); }

std::string make_dataset_template(const std::string& dataset_name, const DatasetDescription& description,
                                  bool is_data_private) {
  std::string text = fmt::format(R"(# The training data. Replace each TODO, and package again.
schema_version: 1
dataset: {}
short_name: TODO  # what users type: lower-case letters, digits and hyphens
description: TODO
source:
  name: TODO
  release: null
  url: {}
license: {}  # an SPDX identifier, or the name of the terms
license_per_source: {{}}
obligations: []  # what the licence requires besides a citation
acknowledgement: null  # a sentence that publications must contain
citation: []
data_changes: TODO  # how the data differs from its source, or none
results_note: null
)",
                                 quote_text(dataset_name), is_data_private ? "null" : "TODO",
                                 is_data_private ? "non-public" : "TODO");
  text += is_data_private
              ? "private_data: true\ndata_permission: TODO  # who allowed publishing the models\n"
                "share_predictions: TODO  # true publishes the validation masks, case names and splits\n"
              : "private_data: false  # the validation masks, case names and splits are published\n";
  text += fmt::format("imaging_modality:  # {}\n", fmt::join(kModalities, ", "));
  for (Index c = 0; c < description.get_channel_count(); ++c)
    text += fmt::format("  \"{}\": TODO  # {}\n", c, quote_text(description.channel_names[c]));
  text += "labels:  # a readable name for each label\n";
  for (const Target& target : description.labels.targets)
    text += fmt::format("  {0}: {0}\n", quote_text(target.name));
  return text;
}

std::string make_hub_template(const std::string& dataset_name, const std::vector<std::string>& variants) {
  std::string notes;
  for (const std::string& variant : variants)
    notes += has_custom_plans(variant) ? fmt::format("\n  {}: TODO", quote_text(variant)) : "";
  return fmt::format(R"(# The models. Replace each TODO, and package again.
schema_version: 1
dataset: {}
weights_license: TODO  # it inherits the data licence's non-commercial and share-alike terms
recommended_variant: null  # null selects the best cross-validation Dice
inference_trainer: {{}}  # maps a custom trainer to the nnU-Net trainer that builds the same network
citation: []
# For each variant with custom plans, how they differ from nnU-Net's.
variant_notes:{}
)",
                     quote_text(dataset_name), notes.empty() ? " {}" : notes);
}

// Collects the problems of one file. A path is a JSON pointer, such as /source/url.
class AnswerChecker {
 public:
  AnswerChecker(const Json& answers, const char* file_name, const std::string& dataset_name,
                std::vector<std::string>& problems)
      : answers_(answers), file_name_(file_name), problems_(problems) {
    for (const Json leaves = answers.flatten(); const auto& [path, value] : leaves.items())
      check(value != "TODO", path, "is still TODO");
    check(get_answer("/schema_version") == 1, "/schema_version", "must be 1");
    check(get_answer("/dataset") == dataset_name, "/dataset", "must be " + dataset_name);
  }

  Json get_answer(const std::string& path) const {
    const Json::json_pointer pointer(path);
    return answers_.contains(pointer) ? answers_[pointer] : Json();
  }

  static std::string make_path(const char* section, const std::string& key) {
    return (Json::json_pointer() / section / key).to_string();
  }

  // A value that is still TODO is reported only once.
  void check(bool is_valid, const std::string& path, const std::string& requirement) {
    const std::string prefix = fmt::format("{}: {} ", file_name_, path.substr(1));
    if (!is_valid && std::ranges::none_of(
                         problems_, [&](const std::string& problem) { return problem.starts_with(prefix); }))
      problems_.push_back(prefix + requirement);
  }

  void check_text(const std::string& path) {
    const Json answer = get_answer(path);
    check(answer.is_string() && !answer.get<std::string>().empty(), path, "must be a non-empty string");
  }

  // Null is accepted too.
  void check_strings(const std::string& path, Json::value_t container_type) {
    const Json answer = get_answer(path);
    check(answer.is_null() ||
              (answer.type() == container_type && std::ranges::all_of(answer, &Json::is_string)),
          path,
          container_type == Json::value_t::array ? "must be a list of strings" : "must map names to strings");
  }

 private:
  const Json& answers_;
  const char* file_name_;
  std::vector<std::string>& problems_;
};

void check_dataset_answers(AnswerChecker checker, const DatasetDescription& description,
                           bool is_data_private) {
  const Json private_flag = checker.get_answer("/private_data"),
             short_name = checker.get_answer("/short_name");
  checker.check(private_flag.is_null() || private_flag.is_boolean(), "/private_data",
                "must be true or false");
  checker.check(!is_data_private || private_flag == true, "/private_data",
                "must be true, because the data was declared private");
  for (const char* path : {"/description", "/license", "/data_changes", "/source/name",
                           private_flag == true ? "/data_permission" : "/source/url"})
    checker.check_text(path);
  checker.check(private_flag != true || checker.get_answer("/share_predictions").is_boolean(),
                "/share_predictions", "must be true or false");
  checker.check(short_name.is_string() && short_name.get<std::string>().size() <= 40 &&
                    std::regex_match(short_name.get<std::string>(), std::regex("[a-z0-9]+(-[a-z0-9]+)*")),
                "/short_name", "must be at most 40 lower-case letters, digits and single hyphens");
  for (const char* path : {"/citation", "/obligations"}) checker.check_strings(path, Json::value_t::array);
  checker.check_strings("/license_per_source", Json::value_t::object);
  for (const Target& target : description.labels.targets)
    checker.check_text(AnswerChecker::make_path("labels", target.name));
  for (Index c = 0; c < description.get_channel_count(); ++c) {
    const std::string path = fmt::format("/imaging_modality/{}", c);
    const Json modalities = checker.get_answer(path);  // a scalar iterates as itself
    checker.check(!modalities.empty() && std::ranges::all_of(modalities,
                                                             [](const Json& name) {
                                                               return name.is_string() &&
                                                                      std::ranges::contains(
                                                                          kModalities,
                                                                          name.get<std::string>());
                                                             }),
                  path, fmt::format("must be one or a list of {}", fmt::join(kModalities, ", ")));
  }
}

void check_hub_answers(AnswerChecker checker, const std::vector<std::string>& variants) {
  checker.check_text("/weights_license");
  checker.check_strings("/citation", Json::value_t::array);
  for (const char* path : {"/inference_trainer", "/variant_notes"})
    checker.check_strings(path, Json::value_t::object);
  const Json recommended_variant = checker.get_answer("/recommended_variant");
  checker.check(
      recommended_variant.is_null() ||
          std::ranges::any_of(variants, [&](const std::string& name) { return recommended_variant == name; }),
      "/recommended_variant", fmt::format("must be null or one of {}", fmt::join(variants, ", ")));
  checker.check(checker.get_answer("/external_trainer").is_null(), "/external_trainer", "is not supported");
  for (const std::string& variant : variants) {
    if (has_custom_plans(variant)) checker.check_text(AnswerChecker::make_path("variant_notes", variant));
  }
}

}  // namespace

PackageMetadata PackageMetadata::read(const fs::path& directory, const std::string& dataset_name,
                                      const DatasetDescription& description,
                                      const std::vector<std::string>& variants, bool is_data_private) {
  const auto read_answers = [&](const char* name, const std::string& template_text) {
    if (!fs::exists(directory / name)) write_file(directory / name, template_text);
    return read_preset("", directory / name);
  };
  PackageMetadata metadata{
      read_answers("dataset.yaml", make_dataset_template(dataset_name, description, is_data_private)),
      read_answers("hub.yaml", make_hub_template(dataset_name, variants))};
  std::vector<std::string> problems;
  check_dataset_answers({metadata.dataset, "dataset.yaml", dataset_name, problems}, description,
                        is_data_private);
  check_hub_answers({metadata.hub, "hub.yaml", dataset_name, problems}, variants);
  require(problems.empty(), "complete these answers in {}, and package again:\n  {}", directory.string(),
          fmt::join(problems, "\n  "));
  return metadata;
}

Json PackageMetadata::make_public_dataset_json(const DatasetDescription& description) const {
  Json json;
  for (const char* key : {"channel_names", "labels", "numTraining", "file_ending", "regions_class_order",
                          "overwrite_image_reader_writer"}) {
    if (description.json.contains(key)) json[key] = description.json[key];
  }
  const auto url = get_json_field(dataset["source"], "url", Json());
  json.update({{"name", dataset["dataset"]},
               {"description", dataset["description"]},
               {"license", dataset["license"]},
               {"reference", url.is_null() ? Json::array() : Json::array({url})},
               {"citation", get_json_field(dataset, "citation", Json::array())}});
  if (!get_json_field(dataset, "license_per_source", Json()).empty())
    json["license_per_source"] = dataset["license_per_source"];
  return json;
}

}  // namespace nnunet
