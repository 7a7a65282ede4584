#include "formats/pth_container.h"
#include "formats/safetensors.h"
#include "model_archive/checkpoint_files.h"
#include "model_archive/redaction.h"
#include "planning/shareable.h"

namespace nnunet {
namespace {

using Node = PickleGraph::Node;
// `is_scalar` is true if the value is None, a boolean or a number.
using EntryFilter = std::function<bool(std::string_view key, bool is_scalar)>;

// The keys that nnU-Net's trainer writes. Custom trainers add other keys, which may hold case names or
// images.
constexpr auto kCheckpointKeys = std::to_array<std::string_view>(
    {"network_weights", "optimizer_state", "grad_scaler_state", "logging", "_best_ema", "current_epoch",
     "init_args", "trainer_name", "inference_allowed_mirroring_axes", kExtraKey});
constexpr auto kInitArgsKeys =
    std::to_array<std::string_view>({"plans", "configuration", "fold", "dataset_json", "device"});
constexpr auto kLoggingKeys = std::to_array<std::string_view>(
    {"mean_fg_dice", "ema_fg_dice", "dice_per_class_or_region", "train_losses", "val_losses", "lrs",
     "epoch_start_timestamps", "epoch_end_timestamps"});

// The operations that redaction needs, on a pickle. They edit it in place and keep all Python types.
struct PickleAccess {
  const PickleGraph& graph;
  PickleEditor& editor;

  std::optional<Node> find_value(Node dict, std::string_view key) const {
    return graph.find_value(dict, key);
  }
  Json to_json(Node node) const { return decode_pickle_json(graph, node); }
  void replace_object(Node node, const Json& value) const { editor.replace_object(node, value); }
  void filter_entries(Node dict, const EntryFilter& should_keep) const {
    editor.filter_entries(dict, [&](std::string_view key, Node value) {
      const auto opcode = static_cast<char>(graph.get_instruction(value).opcode);
      return should_keep(key, std::string_view("NKMJG\x88\x89\x8a").contains(opcode));
    });
  }
};

// The same on decoded objects. The edits are recorded, and `apply_edits` copies the dictionaries above them.
struct ObjectAccess {
  using Object = const PickleValue*;

  ObjectStore objects;
  std::map<Object, Object> replacements;

  static std::optional<Object> find_value(Object dict, std::string_view key) {
    return dict->find(key) != nullptr ? std::optional(dict->find(key)) : std::nullopt;
  }
  static Json to_json(Object object) { return object->to_json(); }
  void replace_object(Object object, const Json& value) { replacements[object] = &objects.add_json(value); }
  void filter_entries(Object dict, const EntryFilter& should_keep) {
    const PickleValue& filtered_dict =
        objects.filter_entries(*dict, [&](std::string_view key, const PickleValue& value) {
          return should_keep(key, value.kind <= PickleValue::Kind::real);
        });
    if (filtered_dict.items != dict->items) replacements[dict] = &filtered_dict;
  }

  Object apply_edits(Object object) {
    if (replacements.contains(object)) object = replacements.at(object);
    if (object->kind != PickleValue::Kind::dict) return object;
    PickleValue dict = *object;
    for (Object& item : dict.items) item = apply_edits(item);
    return &objects.add_object(std::move(dict));
  }
};

template <class Access, class Object>
void redact_checkpoint(Access& access, Object root) {
  const auto remove_unknown_entries = [&](Object dict, std::span<const std::string_view> keys) {
    access.filter_entries(dict, [&](std::string_view key, bool is_scalar) {
      return is_scalar || std::ranges::contains(keys, key);
    });
  };
  require(access.find_value(root, "network_weights").has_value(),
          "the checkpoint key \"network_weights\" is missing");
  remove_unknown_entries(root, kCheckpointKeys);
  if (const auto logging = access.find_value(root, "logging")) remove_unknown_entries(*logging, kLoggingKeys);
  if (const auto init_args = access.find_value(root, "init_args")) {
    remove_unknown_entries(*init_args, kInitArgsKeys);
    if (const auto dataset = access.find_value(*init_args, "dataset_json")) {
      // Filtering keeps the Python types of the other entries, such as the tuples of regions.
      const Json shareable_json = make_shareable_dataset_json(access.to_json(*dataset));
      access.filter_entries(*dataset,
                            [&](std::string_view key, bool) { return shareable_json.contains(key); });
    }
  }
  const auto extras = access.find_value(root, kExtraKey);
  if (const auto recipe = extras ? access.find_value(*extras, "recipe") : std::nullopt) {
    const Json original_json = access.to_json(*recipe),
               shareable_json = make_shareable_recipe_json(original_json);
    if (shareable_json != original_json) access.replace_object(*recipe, shareable_json);
  }
}

bool write_redacted_safetensors(const fs::path& file, const fs::path& redacted_file) {
  const SafetensorsReader source(file);
  ObjectAccess access;
  redact_checkpoint(access, &source.get_root());
  if (access.replacements.empty()) return false;
  write_safetensors(redacted_file, *access.apply_edits(&source.get_root()), source);
  return true;
}

bool write_redacted_pth(const fs::path& file, const fs::path& redacted_file) {
  bool is_written = false;
  const PthContainer source(file, [&](const PthContainer& container, const PickleGraph& graph) {
    PickleEditor editor(graph);
    PickleAccess access{graph, editor};
    redact_checkpoint(access, graph.get_root());
    is_written = editor.has_edits();
    if (is_written) container.write_edited_copy(graph, editor, redacted_file);
  });
  return is_written;
}

}  // namespace

bool write_redacted_checkpoint(const fs::path& file, const fs::path& redacted_file) {
  return with_error_context(file.string(), [&] {
    return is_safetensors_file(file) ? write_redacted_safetensors(file, redacted_file)
                                     : write_redacted_pth(file, redacted_file);
  });
}

}  // namespace nnunet
