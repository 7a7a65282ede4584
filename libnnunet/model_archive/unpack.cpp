#include "model_archive/unpack.h"

#include "dataset/workspace.h"
#include "formats/zip.h"
#include "model_archive/checkpoint_files.h"

namespace nnunet {
namespace {

constexpr std::size_t kMaxEntryCount = 1'000'000;

// Returns the entry's relative path, or nullopt for directories and for hidden files such as locks and macOS
// metadata.
std::optional<fs::path> parse_entry_name(const std::string& name) {
  if (name.ends_with('/')) return std::nullopt;
  fs::path path;
  bool is_hidden = false;
  for (const fs::path& component : fs::path(name)) {
    if (component == ".") continue;
    if (component == "__MACOSX" || (component.native().starts_with('.') && component != "..")) {
      is_hidden = true;
    } else {
      path /= with_error_context(fmt::format("the entry {:?}", name),
                                 [&] { return validate_path_component(component.string()); });
    }
  }
  return is_hidden || path.empty() ? std::nullopt : std::optional(path);
}

std::map<fs::path, std::string> list_entries(const ZipReader& reader, const fs::path& directory) {
  const std::vector<std::string> names = reader.list_entry_names();
  require(names.size() <= kMaxEntryCount, ErrorCode::limit_exceeded,
          "the zip has {} entries, past the limit of {}", names.size(), kMaxEntryCount);
  std::map<fs::path, std::string> entries;
  Index total_bytes = 0;
  for (const std::string& name : names) {
    const std::optional<fs::path> path = parse_entry_name(name);
    if (!path) continue;
    require(entries.emplace(*path, name).second, "the zip holds {:?} twice", path->string());
    total_bytes += reader.get_entry_bytes(name);
  }
  const auto free_bytes = static_cast<Index>(fs::space(directory).available);
  require(total_bytes <= free_bytes, ErrorCode::limit_exceeded,
          "the zip unpacks to {} bytes, and {} has {} bytes free", total_bytes,
          directory.parent_path().string(), free_bytes);
  return entries;
}

bool is_dataset_directory(const fs::path& path) { return path.filename().native().starts_with("Dataset"); }

// Returns the model's path relative to nnUNet_results. `model_path` is its directory inside the zip, and is
// empty if its files are at the top level. Names that `model_path` lacks are read from plans.json and
// `checkpoint`.
fs::path get_model_destination(const fs::path& directory, const fs::path& model_path,
                               const fs::path& checkpoint) {
  if (is_dataset_directory(model_path.parent_path()))
    return model_path.parent_path().filename() / model_path.filename();
  require(fs::exists(directory / model_path / "plans.json"), "the zip holds {} without {}",
          checkpoint.string(), (model_path / "plans.json").string());
  const Json plans = read_json(directory / model_path / "plans.json");
  std::string dataset = validate_path_component(get_json_field<std::string>(plans, "dataset_name"));
  if (const auto dataset_id = parse_dataset_id(dataset);
      dataset_id && dataset.starts_with("Task") && dataset.contains('_'))
    dataset = fmt::format("Dataset{:03}{}", *dataset_id, dataset.substr(dataset.find('_')));
  const std::string name = model_path.filename();
  if (name.find("__") != name.rfind("__")) return fs::path(dataset) / name;
  return with_error_context(checkpoint.string(), [&] {
    const auto source = open_checkpoint_source(directory / checkpoint, [](const PickleGraph& graph) {
      return Pickle(graph, std::to_array<std::string_view>({"trainer_name", "init_args"}));
    });
    const ModelName model_name{source->get_root().at("init_args").at("configuration").text,
                               source->get_root().at("trainer_name").text,
                               get_json_field<std::string>(plans, "plans_name", "nnUNetPlans")};
    return fs::path(dataset) / model_name.get_directory_name();
  });
}

}  // namespace

UnpackedArchive unpack_archive(const fs::path& archive, const fs::path& directory) {
  const ZipReader reader(archive);
  const std::map<fs::path, std::string> entries = list_entries(reader, directory);
  std::map<fs::path, fs::path> checkpoint_by_model;
  for (const auto& [path, name] : entries) {
    reader.extract_entry(name, directory / path);
    if (is_checkpoint_file(path) && path.parent_path().filename().native().starts_with("fold_"))
      checkpoint_by_model.emplace(path.parent_path().parent_path(), path);
  }
  require(!checkpoint_by_model.empty(), "the zip holds no checkpoint (fold_N/NAME.pth or .safetensors)");

  const auto find_ancestor = [](fs::path path, const auto& predicate) -> std::optional<fs::path> {
    while (!path.empty()) {
      path = path.parent_path();
      if (predicate(path)) return path;
    }
    return std::nullopt;
  };
  const auto is_model = [&](const fs::path& path) { return checkpoint_by_model.contains(path); };
  UnpackedArchive unpacked_archive;
  for (const auto& [model_path, checkpoint] : checkpoint_by_model) {
    require(!find_ancestor(model_path, is_model), "the model {} is inside another model",
            model_path.string());
    const fs::path destination = get_model_destination(directory, model_path, checkpoint);
    require(unpacked_archive.model_directories.emplace(destination, directory / model_path).second,
            "the zip holds two models that both belong in {}", destination.string());
  }
  for (const auto& [path, name] : entries) {
    const std::optional<fs::path> dataset = find_ancestor(path, is_dataset_directory);
    if (dataset && !find_ancestor(path, is_model))
      unpacked_archive.dataset_files[dataset->filename() / path.lexically_relative(*dataset)] =
          directory / path;
  }
  return unpacked_archive;
}

}  // namespace nnunet
