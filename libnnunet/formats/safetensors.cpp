#include "formats/safetensors.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "formats/hash.h"
#include "formats/tagged_json.h"

namespace nnunet {
namespace {

using Kind = PickleValue::Kind;

constexpr const char *kStateTensor = "__nnunet_checkpoint_state__", *kMetadataKey = "__metadata__",
                     *kFormatName = "nnunetv2-checkpoint";
constexpr int kCheckpointVersion = 1;

struct TypeName {
  std::string_view name;
  ElementType type;
};
constexpr auto kTypeNames = std::to_array<TypeName>({{"F64", {'f', 8}},
                                                     {"F32", {'f', 4}},
                                                     {"F16", {'f', 2}},
                                                     {"BF16", {'B', 2}},
                                                     {"I64", {'i', 8}},
                                                     {"I32", {'i', 4}},
                                                     {"I16", {'i', 2}},
                                                     {"I8", {'i', 1}},
                                                     {"U64", {'u', 8}},
                                                     {"U32", {'u', 4}},
                                                     {"U16", {'u', 2}},
                                                     {"U8", {'u', 1}},
                                                     {"BOOL", {'b', 1}}});

ArrayView locate_array(const PickleValue& entry, std::string_view data) {
  const auto* type = std::ranges::find(kTypeNames, entry.at("dtype").text, &TypeName::name);
  require(type != kTypeNames.end(), "the dtype {:.20?} is not supported", entry.at("dtype").text);
  require(entry.at("shape").items.size() <= 8, ErrorCode::limit_exceeded,
          "\"shape\" has {} axes; the limit is 8", entry.at("shape").items.size());
  ArrayView array{type->type, entry.at("shape").to_json().get<std::vector<Index>>()};
  const Index begin = entry.at("data_offsets").get_item(0).integer,
              end = entry.at("data_offsets").get_item(1).integer;
  require(0 <= begin && begin <= end && end <= std::ssize(data),
          "\"data_offsets\" is [{}, {}], but the file has {} bytes of data; it may be truncated", begin, end,
          data.size());
  require(end - begin == compute_element_count(array.shape) * array.type.size_bytes,
          "\"data_offsets\" spans {} bytes, which is not the size of shape {} of {}", end - begin,
          array.shape, type->name);
  array.bytes = data.substr(begin, end - begin);
  return array;
}

// Each value of `metadata` is JSON inside a string.
bool is_checkpoint_metadata(const PickleValue* metadata) {
  const PickleValue* format = metadata != nullptr ? metadata->find("format") : nullptr;
  if (format == nullptr || format->text != Json(kFormatName).dump()) return false;
  const int version = parse_json(metadata->at("format_version").text);
  require(version <= kCheckpointVersion,
          "the checkpoint has format version {}, from a later nnU-Net; this release reads versions up to {}",
          version, kCheckpointVersion);
  return true;
}

Json make_metadata(const PickleValue& root) {
  Json metadata{{"format", Json(kFormatName).dump()},
                {"format_version", std::to_string(kCheckpointVersion)},
                {"contains_training_state", root.find("optimizer_state") != nullptr ? "true" : "false"}};
  const PickleValue* init_args = root.find("init_args");
  for (const auto& [dict, key] : {std::pair{&root, "trainer_name"},
                                  {init_args, "configuration"},
                                  {init_args, "fold"},
                                  {&root, "current_epoch"},
                                  {&root, "inference_allowed_mirroring_axes"}}) {
    const PickleValue* value = dict != nullptr ? dict->find(key) : nullptr;
    metadata[key] = (value != nullptr ? value->to_json() : Json()).dump();
  }
  return metadata;
}

struct NamedTensor {
  std::string name;
  TensorInfo info;
  const PickleValue* object;
};

// Returns the tagged JSON of `root`. Appends each distinct tensor to `tensors`, named by its first path.
std::string encode_state(const PickleValue& root, const TensorSource& source,
                         std::vector<NamedTensor>& tensors) {
  std::map<std::string, std::string> names_by_identity;
  std::set<std::string> used_names{kStateTensor, kMetadataKey};
  return format_tagged_json(root, [&](const PickleValue& object, std::string_view path) {
    if (!source.is_tensor(object)) return std::optional<std::string>();
    TensorInfo info = source.describe_tensor(object);
    const auto [entry, is_new] = names_by_identity.try_emplace(info.identity);
    if (is_new) {
      constexpr std::string_view kWeightsPrefix = "network_weights/";
      std::string& name = entry->second =
          path.substr(path.starts_with(kWeightsPrefix) ? kWeightsPrefix.size() : 0);
      while (!used_names.insert(name).second) name += fmt::format("#{}", tensors.size());
      tensors.push_back({name, std::move(info), &object});
    }
    return std::optional(entry->second);
  });
}

}  // namespace

SafetensorsReader::SafetensorsReader(const fs::path& file) : mapping_(file) {
  const std::string_view bytes = mapping_.get_bytes();
  std::uint64_t header_bytes = 0;
  require(bytes.size() > sizeof header_bytes && bytes[sizeof header_bytes] == '{',
          "not a safetensors file: no JSON header follows the first 8 bytes");
  std::memcpy(&header_bytes, bytes.data(), sizeof header_bytes);
  const std::string_view contents = bytes.substr(sizeof header_bytes);
  require(header_bytes <= contents.size(),
          "the header has {} bytes, but the file has {}; it may be truncated", header_bytes, bytes.size());
  const PickleValue& header = parse_tagged_json(contents.substr(0, header_bytes), objects_);
  PickleValue state_dict{.kind = Kind::dict};
  for (std::size_t i = 0; i < header.items.size(); i += 2) {
    const std::string& name = header.get_item(i).text;
    if (name == kMetadataKey) continue;
    with_error_context(fmt::format("tensor {:.200?}", name), [&] {
      require(
          arrays_.emplace(name, locate_array(header.get_item(i + 1), contents.substr(header_bytes))).second,
          "the header lists the name twice");
    });
    state_dict.items.insert(
        state_dict.items.end(),
        {header.items[i], &objects_.add_object({.kind = Kind::persistent, .text = name})});
  }
  root_ =
      is_checkpoint_metadata(header.find(kMetadataKey))
          ? &parse_tagged_json(get_array({.kind = Kind::persistent, .text = kStateTensor}).bytes, objects_)
          : &objects_.set_entry({.kind = Kind::dict}, "network_weights", objects_.add_object(state_dict));
}

bool SafetensorsReader::is_tensor(const PickleValue& object) const { return object.kind == Kind::persistent; }

const ArrayView& SafetensorsReader::get_array(const PickleValue& tensor) const {
  require(is_tensor(tensor), "expected a tensor, which is an object whose \"$type\" is \"tensor\"");
  const auto entry = arrays_.find(tensor.text);
  require(entry != arrays_.end(), "the header lacks the tensor {:.200?}", tensor.text);
  return entry->second;
}

TensorInfo SafetensorsReader::describe_tensor(const PickleValue& tensor) const {
  const ArrayView& array = get_array(tensor);
  return {tensor.text, array.type, array.shape};
}

void SafetensorsReader::read_bytes(const PickleValue& tensor, const ChunkConsumer& consume) const {
  const std::string_view bytes = get_array(tensor).bytes;
  consume(bytes);
  mapping_.release_pages(bytes);
}

void write_safetensors(const fs::path& file, const PickleValue& root, const TensorSource& source) {
  std::vector<NamedTensor> tensors;
  const std::string state = encode_state(root, source, tensors);
  tensors.push_back(
      {kStateTensor, {"", ElementType::from_type<std::uint8_t>(), {std::ssize(state)}}, nullptr});
  // In this order, every tensor is aligned to its element size without padding.
  std::ranges::sort(tensors, {}, [](const NamedTensor& tensor) {
    return std::pair(-tensor.info.type.size_bytes, std::string_view(tensor.name));
  });
  std::string header = fmt::format("{{\"{}\":{}", kMetadataKey, make_metadata(root).dump());
  Index offset = 0;
  for (const auto& [name, info, object] : tensors) {
    const Index end = offset + compute_element_count(info.shape) * info.type.size_bytes;
    const Json entry{{"dtype", std::ranges::find(kTypeNames, info.type, &TypeName::type)->name},
                     {"shape", info.shape},
                     {"data_offsets", {std::exchange(offset, end), end}}};
    header += fmt::format(",{}:{}", Json(name).dump(), entry.dump());
  }
  header += '}';
  header.resize(round_up(std::ssize(header), 8), ' ');

  AtomicFile output(file);
  output.append(as_byte_view(std::array<std::uint64_t, 1>{header.size()}));
  output.append(header);
  for (const NamedTensor& tensor : tensors) {
    if (tensor.object == nullptr) {
      output.append(state);
    } else {
      source.read_bytes(*tensor.object, [&](std::string_view chunk) { output.append(chunk); });
    }
  }
  output.flush_to_disk();
  output.commit();
}

std::string compute_content_sha256(const TensorSource& source) {
  std::vector<NamedTensor> tensors;
  Sha256 hash;
  hash.update(encode_state(source.get_root(), source, tensors));
  for (const auto& [name, info, object] : tensors) {
    hash.update(fmt::format("{} {}", info.type.get_numpy_name(), info.shape));
    source.read_bytes(*object, [&](std::string_view chunk) { hash.update(chunk); });
  }
  return hash.finish();
}

}  // namespace nnunet
