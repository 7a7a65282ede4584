#include "dataset/description.h"

#include "base/text.h"

namespace nnunet {
namespace {

constexpr std::size_t kMaxChannelCount = 1024;

std::vector<std::string> read_channel_names(const Json& channels) {
  require(channels.is_structured() && !channels.empty() && channels.size() <= kMaxChannelCount,
          "\"channel_names\" must name 1 to {} channels, such as {{\"0\": \"CT\"}}; got a JSON {} of size {}",
          kMaxChannelCount, channels.type_name(), channels.size());
  std::map<int, std::string> names_by_index;
  std::string keys_text;
  for (const auto& [key, name] : channels.items()) {
    require(name.is_string(), "the name of channel {} must be a string, not a JSON {}", key,
            name.type_name());
    names_by_index[parse_integer(key).value_or(-1)] = name;
    keys_text += fmt::format("{}{:?}", keys_text.empty() ? "" : ", ", key);
  }
  require(names_by_index.size() == channels.size() && names_by_index.begin()->first == 0 &&
              names_by_index.rbegin()->first + 1 == std::ssize(names_by_index),
          "the keys of \"channel_names\" must be \"0\" to \"{}\", not {}", channels.size() - 1, keys_text);
  std::vector<std::string> names;
  names.reserve(names_by_index.size());
  for (const auto& [index, name] : names_by_index) names.push_back(name);
  return names;
}

}  // namespace

DatasetDescription::DatasetDescription(Json description) : json(std::move(description)) {
  const bool is_legacy_layout = json.contains("modality") && !json.contains("channel_names");
  channel_names = read_channel_names(get_json_member(json, is_legacy_layout ? "modality" : "channel_names"));
  labels = read_label_scheme(json);
  file_extension = is_legacy_layout ? get_json_field<std::string>(json, "file_ending", ".nii.gz")
                                    : get_json_field<std::string>(json, "file_ending");
  if (!file_extension.starts_with('.')) file_extension.insert(0, ".");
  file_extension = get_single_file_extension(file_extension);
  validate_path_component("case" + file_extension);
  if (const Json case_count = get_json_field(json, "numTraining", Json(1));
      case_count.is_string() && parse_integer(case_count.get<std::string>())) {
    json["numTraining"] = parse_integer(case_count.get<std::string>()).value_or(0);
  }
  // Throws for an unsupported extension. "numTraining" and "overwrite_image_reader_writer" are validated only
  // where raw cases are read, because a trained model uses neither.
  ImageReader::from_extension("case" + file_extension);

  for (const char* key : {"modality", "training", "test"}) json.erase(key);
  json["channel_names"] = Json::object();
  for (Index c = 0; c < get_channel_count(); ++c) json["channel_names"][std::to_string(c)] = channel_names[c];
  json["file_ending"] = file_extension;
}

DatasetDescription DatasetDescription::read(const fs::path& file) {
  Json description = read_json(file);
  return with_error_context(file.string(), [&] { return DatasetDescription(std::move(description)); });
}

ImageReader DatasetDescription::get_reader() const {
  const auto reader_name = get_json_field<std::string>(json, "overwrite_image_reader_writer", "");
  const ImageReader default_reader = ImageReader::from_extension("case" + file_extension);
  return reader_name.empty() || reader_name == "None" ? default_reader : ImageReader::from_name(reader_name);
}

}  // namespace nnunet
