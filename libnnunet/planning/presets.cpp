#include "planning/presets.h"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>
#include <sstream>

#include <charconv>

#include "base/text.h"

namespace nnunet {
namespace {

const std::map<std::string, std::string>& get_built_in_presets() {
  static const std::map<std::string, std::string> presets{
#include "presets.inc"
  };
  return presets;
}

Json parse_yaml_scalar(const YAML::Node& node) {
  if (node.Tag() != "?") return node.Scalar();  // quoted
  // Parse integers as decimal. yaml-cpp would read 010 as octal.
  const std::string_view text = node.Scalar();
  Index integer = 0;
  if (const auto [end, error] = std::from_chars(text.begin(), text.end(), integer);
      error == std::errc() && end == text.end()) {
    return integer;
  }
  if (double real_value = 0; YAML::convert<double>::decode(node, real_value)) return real_value;
  if (bool bool_value = false; YAML::convert<bool>::decode(node, bool_value)) return bool_value;
  return text;
}

// YAML aliases let a short text describe a huge or cyclic tree, so the depth and the node count are limited.
Json convert_yaml_node(const YAML::Node& node, int depth, int& remaining_node_count) {
  require(depth < 32, ErrorCode::limit_exceeded, "the YAML is nested too deeply; the limit is 32 levels");
  require(--remaining_node_count > 0, ErrorCode::limit_exceeded,
          "the YAML has too many values; expected fewer than 20000 after expanding aliases");
  if (node.IsScalar()) return parse_yaml_scalar(node);
  Json json = node.IsMap() ? Json::object() : node.IsSequence() ? Json::array() : Json();
  for (const auto& child : node) {
    if (node.IsSequence()) {
      json.push_back(convert_yaml_node(child, depth + 1, remaining_node_count));
      continue;
    }
    const auto key = child.first.as<std::string>();
    require(!json.contains(key), "line {}: the key {:?} appears twice", child.first.Mark().line + 1, key);
    json[key] = convert_yaml_node(child.second, depth + 1, remaining_node_count);
  }
  return json;
}

// Throws if two documents start at the same position. After a stray comma, yaml-cpp would otherwise return
// empty documents forever.
class ParserProgressCheck : public YAML::EventHandler {
  void OnDocumentStart(const YAML::Mark& mark) override {
    require(std::exchange(last_document_offset_, mark.pos) != mark.pos,
            "line {}, column {}: unexpected token in the YAML", mark.line + 1, mark.column + 1);
  }
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark&, YAML::anchor_t) override {}
  void OnAlias(const YAML::Mark&, YAML::anchor_t) override {}
  void OnScalar(const YAML::Mark&, const std::string&, YAML::anchor_t, const std::string&) override {}
  void OnSequenceStart(const YAML::Mark&, const std::string&, YAML::anchor_t,
                       YAML::EmitterStyle::value) override {}
  void OnSequenceEnd() override {}
  void OnMapStart(const YAML::Mark&, const std::string&, YAML::anchor_t, YAML::EmitterStyle::value) override {
  }
  void OnMapEnd() override {}

  int last_document_offset_ = -1;
};

Json resolve_preset_recursively(const std::string& kind, const std::string& root, const std::string& name,
                                int depth) {
  require(depth < 16, "\"inherits_from\" is cyclic or 16 levels deep at {:?}", name);
  Json child_settings = read_preset(kind, name);
  if (name == root) return child_settings;
  return with_error_context(name, [&] {
    auto parent_name = get_json_field(child_settings, "inherits_from", root);
    if (is_yaml_file(parent_name)) parent_name = (fs::path(name).parent_path() / parent_name).string();
    child_settings.erase("inherits_from");
    Json settings = resolve_preset_recursively(kind, root, parent_name, depth + 1);
    merge_settings(settings, child_settings);
    return settings;
  });
}

}  // namespace

Json parse_yaml(const std::string& text) {
  std::istringstream stream(text);
  ParserProgressCheck progress_check;
  for (YAML::Parser parser(stream); parser.HandleNextDocument(progress_check);) {
  }
  std::vector<YAML::Node> documents = YAML::LoadAll(text);
  std::erase_if(documents, [](const YAML::Node& document) { return document.IsNull(); });
  require(documents.size() < 2, "found {} YAML documents; expected one", documents.size());
  int remaining_node_count = 20'000;
  return documents.empty() ? Json() : convert_yaml_node(documents[0], 0, remaining_node_count);
}

std::vector<std::string> list_preset_names(const std::string& kind) {
  std::vector<std::string> names;
  for (const auto& [path, text] : get_built_in_presets()) {
    if (path.starts_with(kind + "/")) names.push_back(path.substr(kind.size() + 1));
  }
  return names;
}

Json read_preset(const std::string& kind, const std::string& name_or_file) {
  const auto preset = get_built_in_presets().find(kind + "/" + name_or_file);
  if (preset == get_built_in_presets().end() && !is_yaml_file(name_or_file)) {
    fail("{:?} is neither one of the {} nor a YAML file; {}", name_or_file, kind,
         format_suggestion(name_or_file, list_preset_names(kind)));
  }
  const std::string text = preset != get_built_in_presets().end()
                               ? preset->second
                               : std::string(as_string_view(read_file(name_or_file)));
  return with_error_context(name_or_file, [&] {
    Json settings = parse_yaml(text);
    require(settings.is_object(), "expected lines of the form \"key: value\", not a YAML {}",
            settings.type_name());
    return settings;
  });
}

Json resolve_preset(const std::string& kind, const std::string& root, const std::string& name_or_file) {
  return resolve_preset_recursively(kind, root, name_or_file, 0);
}

void merge_settings(Json& settings, const Json& changes) {
  for (const std::string& key : list_json_keys(changes)) {
    if (!settings.contains(key))
      fail("unknown key {:?}; {}", key, format_suggestion(key, list_json_keys(settings)));
    if (!settings[key].is_object() || settings[key].empty()) {
      require(!changes[key].is_null() || settings[key].is_null(), "\"{}\" has no value", key);
      settings[key] = changes[key];
      continue;
    }
    require(changes[key].is_object(), "\"{}\" must be a mapping of keys to values, not a YAML {}", key,
            changes[key].type_name());
    with_error_context(key, [&] { merge_settings(settings[key], changes[key]); });
  }
}

}  // namespace nnunet
