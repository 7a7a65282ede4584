#include "hub_package/model_card.h"

#include <fmt/ranges.h>

#include <regex>

#include "base/text.h"
#include "report/table.h"

namespace nnunet {
namespace {

constexpr std::string_view kCitation =
    "Isensee, F., Jaeger, P. F., Kohl, S. A., Petersen, J., & Maier-Hein, K. H. (2021). nnU-Net: a "
    "self-configuring method for deep "
    "learning-based biomedical image segmentation. Nature Methods, 18(2), 203-211.";

std::string to_text(const Json& value) { return value.is_string() ? value.get<std::string>() : value.dump(); }

// Hugging Face accepts only the identifiers that it knows under "license".
std::string make_front_matter(const std::string& license) {
  const std::string identifier = std::regex_replace(to_lower_case(license), std::regex("[^a-z0-9.]+"), "-");
  const bool is_known = std::regex_match(
      identifier, std::regex("cc-by(-nc)?(-sa|-nd)?-4\\.0|cc0-1\\.0|mit|apache-2\\.0|bsd-[23]-clause"));
  return fmt::format(
      "---\nlibrary_name: nnunet\nlicense: {}{}\ntags: [nnU-Net, medical-imaging, segmentation]\n---\n",
      is_known ? "" : "other\nlicense_name: ", Json(identifier).dump());
}

Table make_variant_table(const PackageMetadata& metadata, const Json& model_info) {
  Table table{
      {"Variant", "Network", "Patch", "Spacing", "Parameters", "Folds", "Cross-validation Dice", "Note"}};
  for (const auto& [name, variant] : model_info["variants"].items()) {
    table.rows.push_back(
        {name + (model_info["default_variant"] == name ? " (default)" : ""), variant["network"],
         fmt::format("{}", fmt::join(variant["patch_size"].get<std::vector<Index>>(), " x ")),
         fmt::format("{:.3g}", fmt::join(variant["spacing"].get<std::vector<double>>(), " x ")),
         to_text(variant["num_parameters"]),
         fmt::format("{}", fmt::join(variant["folds"].get<std::vector<std::string>>(), ", ")),
         variant["cv_dice"].is_null() ? "not cross-validated"
                                      : fmt::format("{:.4f}", variant["cv_dice"].get<double>()),
         get_json_field<std::string>(get_json_field(metadata.hub, "variant_notes", Json::object()), name,
                                     "")});
  }
  return table;
}

Table make_terms_table(const PackageMetadata& metadata) {
  Table table{{"Item", "Value"}};
  const auto add_rows = [&](const char* title, const Json& section, const char* key) {
    for (const Json values = get_json_field(section, key, Json()); const auto& [name, value] : values.items())
      table.rows.push_back({title, (values.is_object() ? name + ": " : "") + to_text(value)});
  };
  add_rows("Source", metadata.dataset["source"], "name");
  add_rows("Release", metadata.dataset["source"], "release");
  add_rows("Address", metadata.dataset["source"], "url");
  for (const auto& [title, key] : {std::pair{"Changes to the data", "data_changes"},
                                   {"Data licence", "license"},
                                   {"Data licence", "license_per_source"},
                                   {"Permission to publish", "data_permission"},
                                   {"Obligation", "obligations"},
                                   {"Acknowledgement", "acknowledgement"},
                                   {"Note on the results", "results_note"},
                                   {"Cite", "citation"}})
    add_rows(title, metadata.dataset, key);
  add_rows("Cite", metadata.hub, "citation");
  table.rows.push_back({"Cite", std::string(kCitation)});
  add_rows("Weights licence", metadata.hub, "weights_license");
  return table;
}

}  // namespace

std::string make_model_card(const PackageMetadata& metadata, const DatasetDescription& description,
                            const Json& model_info) {
  const Table overview{
      {"Dataset", "Description", "Training cases"},
      {{model_info["dataset"], metadata.dataset["description"], to_text(model_info["num_training_cases"])}}};
  Table channels{{"Channel", "Name", "Modality"}}, labels{{"Value", "Label"}};
  for (Index c = 0; c < description.get_channel_count(); ++c)
    channels.rows.push_back(
        {std::to_string(c), description.channel_names[c],
         to_text(metadata.dataset[Json::json_pointer(fmt::format("/imaging_modality/{}", c))])});
  for (const OutputChannel& channel : description.labels.get_output_channels())
    labels.rows.push_back({std::to_string(channel.label),
                           get_json_field(metadata.dataset["labels"], channel.name, channel.name)});
  return fmt::format(
      "{0}\n# nnU-Net: {1}\n\n{2}\n## Use\n\n    nnunet_hub predict {1} -i IMAGES -o MASKS\n\n## "
      "Variants\n\n{3}\n## Input\n\n{4}\n## Labels\n\n{5}\n"
      "## Data, licences and citations\n\n{6}",
      make_front_matter(metadata.hub["weights_license"]), to_text(metadata.dataset["short_name"]),
      overview.to_markdown(), make_variant_table(metadata, model_info).to_markdown(), channels.to_markdown(),
      labels.to_markdown(), make_terms_table(metadata).to_markdown());
}

}  // namespace nnunet
