#include "formats/tagged_json.h"

#include <algorithm>
#include <ranges>

namespace nnunet {
namespace {

using Kind = PickleValue::Kind;

constexpr std::size_t kMaxTextBytes = 64 << 20, kMaxDepth = 64;
constexpr Index kMaxObjectCount = 4'000'000;
constexpr std::string_view kTypeKey = "$type";

// Builds the objects from the parser's events. A JSON tree would take quadratic time for a large dictionary.
class TaggedJsonParser : public Json::json_sax_t {
 public:
  explicit TaggedJsonParser(ObjectStore& store) : store_(store) {}

  const PickleValue& get_root() const { return open_containers_[0].get_item(0); }

  bool null() override { return append_object({}); }
  bool boolean(bool value) override {
    return append_object({.kind = Kind::boolean, .integer = value ? 1 : 0});
  }
  bool number_integer(std::int64_t value) override {
    return append_object({.kind = Kind::integer, .integer = value});
  }
  bool number_unsigned(std::uint64_t value) override {
    require(std::in_range<Index>(value), "the integer {} exceeds 64 signed bits", value);
    return number_integer(static_cast<Index>(value));
  }
  bool number_float(double value, const std::string& /*text*/) override {
    return append_object({.kind = Kind::real, .real = value});
  }
  bool string(std::string& text) override {
    if (text.starts_with(kNonFiniteMarker)) return number_float(std::strtod(text.c_str() + 1, nullptr), "");
    return key(text);
  }
  bool key(std::string& text) override {
    return append_object({.kind = Kind::text, .text = std::move(text)});
  }
  bool binary(Json::binary_t& /*bytes*/) override { return false; }
  bool start_object(std::size_t /*size*/) override { return open_container(Kind::dict); }
  bool start_array(std::size_t /*size*/) override { return open_container(Kind::sequence); }
  bool end_array() override { return append_object(close_container()); }
  bool end_object() override {
    PickleValue dict = close_container();
    return append_object(dict.find(kTypeKey) != nullptr ? decode_tagged_object(dict) : std::move(dict));
  }
  bool parse_error(std::size_t /*offset*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    fail("not valid UTF-8 JSON: {:.300}", error.what());
  }

  static constexpr char kNonFiniteMarker = '\x01';

 private:
  const PickleValue* store_object(PickleValue object) {
    require(store_.get_object_count() < kMaxObjectCount, ErrorCode::limit_exceeded,
            "the JSON holds more than {} values", kMaxObjectCount);
    return &store_.add_object(std::move(object));
  }

  bool append_object(PickleValue object) {
    open_containers_.back().items.push_back(store_object(std::move(object)));
    return true;
  }

  bool open_container(Kind kind) {
    require(open_containers_.size() <= kMaxDepth, ErrorCode::limit_exceeded,
            "the JSON is nested more than {} levels deep", kMaxDepth);
    open_containers_.push_back({.kind = kind});
    return true;
  }

  PickleValue close_container() {
    PickleValue container = std::move(open_containers_.back());
    open_containers_.pop_back();
    return container;
  }

  PickleValue decode_tagged_object(const PickleValue& fields) {
    const std::string& type = fields.at(kTypeKey).text;
    if (type == "tensor") return {.kind = Kind::persistent, .text = fields.at("name").text};
    if (type == "tuple") return {.kind = Kind::sequence, .is_tuple = true, .items = fields.at("items").items};
    if (type == "numpy") return fields.at("value");
    if (type == "numpy_list") return fields.at("values");
    if (type == "ndarray")
      return fields.find("tensor") != nullptr ? fields.at("tensor") : nest_values(fields);
    if (type == "torch.device") return {.kind = Kind::call, .text = type, .items = {&fields.at("value")}};
    if (type == "torch.dtype") return {.kind = Kind::global, .text = "torch." + fields.at("value").text};
    require(type == "dict" || type == "OrderedDict", "the \"{}\" {:.100?} is not supported", kTypeKey, type);
    PickleValue dict{.kind = Kind::dict};
    for (const PickleValue* entry : fields.at("items").items)
      dict.items.insert(dict.items.end(), {&entry->get_item(0), &entry->get_item(1)});
    return dict;
  }

  // Groups an array's flat values into lists, from the last axis to the first.
  PickleValue nest_values(const PickleValue& fields) {
    const auto shape = fields.at("shape").to_json().get<std::vector<Index>>();
    std::vector<const PickleValue*> items = fields.at("values").items;
    require(shape.size() <= 8 && compute_element_count(shape) == std::ssize(items),
            "an \"ndarray\" has {} axes and {} values; expected at most 8 axes, whose product is that count",
            shape.size(), items.size());
    if (items.empty()) return {.kind = Kind::sequence};
    for (const Index length : std::views::reverse(shape)) {
      std::vector<const PickleValue*> lists;
      for (auto begin = items.begin(); begin != items.end(); begin += length)
        lists.push_back(store_object({.kind = Kind::sequence, .items = {begin, begin + length}}));
      items = std::move(lists);
    }
    return *items[0];
  }

  ObjectStore& store_;
  std::vector<PickleValue> open_containers_{1};  // the first receives the root
};

class TaggedJsonFormatter {
 public:
  explicit TaggedJsonFormatter(const TensorNamer& get_tensor_name) : get_tensor_name_(get_tensor_name) {}

  std::string release_text() { return std::move(text_); }

  void write_object(const PickleValue& object, const std::string& path, std::size_t depth) {
    // A tagged dictionary takes three levels of JSON.
    require(3 * depth < kMaxDepth && text_.size() <= kMaxTextBytes, ErrorCode::limit_exceeded,
            "{:.200?} is past the limit of {} levels or {} bytes of JSON", path, kMaxDepth / 3,
            kMaxTextBytes);
    if (const auto name = get_tensor_name_(object, path)) return write_tag("tensor", "name", *name);
    if (object.kind == Kind::sequence) return write_sequence(object, path, depth);
    if (object.kind == Kind::dict) return write_dict(object, path, depth);
    if (object.kind == Kind::call && object.text == "torch.device")
      return write_tag(object.text, "value",
                       object.get_item(0).text +
                           (object.items.size() > 1 ? fmt::format(":{}", object.get_item(1).integer) : ""));
    constexpr std::string_view kTorchPrefix = "torch.";
    if (object.kind == Kind::global && object.text.starts_with(kTorchPrefix) &&
        std::ranges::count(object.text, '.') == 1)
      return write_tag("torch.dtype", "value", object.text.substr(kTorchPrefix.size()));
    const Json value = object.to_json();
    require(
        value.is_null() ? object.kind == Kind::none : value.is_primitive(),
        "{:.200?} is a Python object ({:.100}) that is neither a tensor, a number, a string nor a container",
        path, object.kind == Kind::bytes ? "bytes" : object.text);
    write_primitive(value);
  }

 private:
  void write_primitive(const Json& value) {
    if (value.is_number_float() && !std::isfinite(value.get<double>())) {
      text_ += std::isnan(value.get<double>()) ? "NaN" : value > 0 ? "Infinity" : "-Infinity";
    } else {
      text_ += value.dump(-1, ' ', /*ensure_ascii=*/true);
    }
  }

  void write_tag(const std::string& type, const char* key, const std::string& value) {
    write_primitive({{kTypeKey, type}, {key, value}});
  }

  void write_sequence(const PickleValue& sequence, const std::string& path, std::size_t depth) {
    text_ += sequence.is_tuple ? R"({"$type":"tuple","items":[)" : "[";
    for (std::size_t i = 0; i < sequence.items.size(); ++i) {
      if (i > 0) text_ += ',';
      write_object(*sequence.items[i], fmt::format("{}/{}", path, i), depth + 1);
    }
    text_ += sequence.is_tuple ? "]}" : "]";
  }

  void write_dict(const PickleValue& dict, const std::string& path, std::size_t depth) {
    bool is_plain = true;
    for (std::size_t i = 0; i < dict.items.size(); i += 2)
      is_plain = is_plain && dict.items[i]->kind == Kind::text && dict.items[i]->text != kTypeKey;
    text_ += is_plain ? "{" : R"({"$type":"dict","items":[)";
    for (std::size_t i = 0; i < dict.items.size(); i += 2) {
      const PickleValue& key = dict.get_item(i);
      const std::string entry_path =
          fmt::format("{}{}{:.1000}", path, depth == 0 ? "" : "/",
                      key.kind == Kind::text ? key.text : std::to_string(key.integer));
      if (i > 0) text_ += ',';
      if (!is_plain) text_ += '[';
      write_object(key, entry_path, depth + 1);
      text_ += is_plain ? ':' : ',';
      write_object(dict.get_item(i + 1), entry_path, depth + 1);
      if (!is_plain) text_ += ']';
    }
    text_ += is_plain ? "}" : "]}";
  }

  const TensorNamer& get_tensor_name_;
  std::string text_;
};

}  // namespace

const PickleValue& parse_tagged_json(std::string_view text, ObjectStore& store) {
  require(text.size() <= kMaxTextBytes, ErrorCode::limit_exceeded, "the JSON has {} bytes; the limit is {}",
          text.size(), kMaxTextBytes);
  TaggedJsonParser parser(store);
  const auto quote_number = [](std::string_view token) {
    return Json(TaggedJsonParser::kNonFiniteMarker + std::string(token)).dump();
  };
  Json::sax_parse(replace_non_finite_numbers(text, quote_number), &parser);
  return parser.get_root();
}

std::string format_tagged_json(const PickleValue& root, const TensorNamer& get_tensor_name) {
  TaggedJsonFormatter formatter(get_tensor_name);
  formatter.write_object(root, "", 0);
  return formatter.release_text();
}

}  // namespace nnunet
