#include "formats/pth_container.h"

#include <set>

namespace nnunet {
namespace {

using Node = PickleGraph::Node;
using Role = PickleGraph::Role;

constexpr Index kChunkBytes = Index{1} << 20;
constexpr std::string_view kLegacyMagic = "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
constexpr std::size_t kZipIdFieldCount = 5;  // "storage", type, key, device, element count

std::string find_prefix(const ZipReader& archive) {
  for (const std::string& name : archive.list_entry_names()) {
    if (name.ends_with("/data.pkl")) return name.substr(0, name.rfind('/') + 1);
  }
  fail("not a PyTorch checkpoint: the zip holds no data.pkl");
}

// Returns the number of bytes read, which is less than buffer.size() at the end of the file.
Index read_at(std::ifstream& stream, Index offset, std::span<char> buffer) {
  stream.clear();
  return stream.seekg(offset).read(buffer.data(), std::ssize(buffer)).gcount();
}

bool has_legacy_magic(std::ifstream& stream) {
  std::string header(32, '\0');
  read_at(stream, 0, header);
  return header.starts_with('\x80') && header.contains(kLegacyMagic);
}

// Reads the pickle at `offset` up to its STOP opcode, and advances `offset` past it.
Bytes read_next_pickle(std::ifstream& stream, Index& offset) {
  Bytes bytes;
  std::size_t length = 0;
  for (bool is_complete = false; !is_complete;) {
    if (const auto instruction = decode_pickle_instruction(as_string_view(bytes), length)) {
      length += instruction->encoded_bytes.size();
      is_complete = instruction->opcode == '.';
      continue;
    }
    const Index buffered_bytes = std::ssize(bytes);
    bytes.resize(buffered_bytes + buffered_bytes / 4 + 65536);
    const Index read_bytes =
        read_at(stream, offset + buffered_bytes, std::span(bytes).subspan(buffered_bytes));
    require(read_bytes > 0, "the pickle at byte {} is cut short", offset);
    bytes.resize(buffered_bytes + read_bytes);
  }
  bytes.resize(length);
  offset += static_cast<Index>(length);
  return bytes;
}

Index get_element_bytes(const std::string& storage_type) {
  constexpr std::array<std::pair<std::string_view, Index>, 12> kElementBytes{{{"Byte", 1},
                                                                              {"Char", 1},
                                                                              {"Bool", 1},
                                                                              {"Short", 2},
                                                                              {"Half", 2},
                                                                              {"BFloat16", 2},
                                                                              {"Int", 4},
                                                                              {"Float", 4},
                                                                              {"Long", 8},
                                                                              {"Double", 8},
                                                                              {"ComplexFloat", 8},
                                                                              {"ComplexDouble", 16}}};
  for (const auto& [name, element_bytes] : kElementBytes) {
    if (storage_type.ends_with(fmt::format(".{}Storage", name))) return element_bytes;
  }
  require(storage_type.ends_with(".UntypedStorage"), "the tensor storage type {:?} is not supported",
          storage_type);
  return 1;
}

std::vector<Node> list_persistent_ids(const PickleGraph& graph) {
  std::set<Node> ids;
  for (Node node = 0; node < graph.get_node_count(); ++node) {
    if (graph.get_instruction(node).opcode == 'Q') ids.insert(graph.get_children(node, Role::operand)[0]);
  }
  return {ids.begin(), ids.end()};
}

}  // namespace

PthContainer::PthContainer(const fs::path& file,
                           const std::function<void(const PthContainer&, const PickleGraph&)>& use_pickle)
    : file_(file), legacy_stream_(std::make_shared<std::ifstream>(file, std::ios::binary)) {
  if (has_legacy_magic(*legacy_stream_)) {
    Index offset = 0;
    // The magic number, the format version and a description of the system precede the main pickle.
    for (int i = 0; i < 3; ++i) read_next_pickle(*legacy_stream_, offset);
    const Bytes pickle = read_next_pickle(*legacy_stream_, offset);
    const PickleGraph graph(as_string_view(pickle));
    locate_legacy_storages(graph, offset);
    use_pickle(*this, graph);
    return;
  }
  legacy_stream_.reset();
  const ZipReader& archive = archive_.emplace(file);
  prefix_ = find_prefix(archive);
  // PyTorch does not compress, but another program may have. The limit keeps memory proportional to the file.
  const Index pickle_bytes = archive.get_entry_bytes(prefix_ + "data.pkl"),
              max_bytes = (Index{1} << 20) + 8 * static_cast<Index>(fs::file_size(file));
  require(pickle_bytes <= max_bytes, ErrorCode::limit_exceeded,
          "data.pkl unpacks to {} bytes, past the limit of {} for a file of this size", pickle_bytes,
          max_bytes);
  const Bytes pickle = archive.read(prefix_ + "data.pkl");
  use_pickle(*this, PickleGraph(as_string_view(pickle)));
}

// Each storage is its element count followed by its values, in the order of the list at `keys_offset`.
void PthContainer::locate_legacy_storages(const PickleGraph& graph, Index keys_offset) {
  std::map<std::string, Index> element_bytes_by_key;
  PickleBudget budget(Index{128} << 20);
  for (const Node node : list_persistent_ids(graph)) {
    const Pickle id_pickle(graph, node, budget);
    const PickleValue& id = id_pickle.get_root();
    if (id.get_item(0).text != "storage") continue;
    require(
        id.items.size() <= kZipIdFieldCount || id.get_item(kZipIdFieldCount).kind == PickleValue::Kind::none,
        "storage views, which only PyTorch 0.4 and older write, are not supported");
    element_bytes_by_key[id.get_item(2).text] = get_element_bytes(id.get_item(1).text);
  }
  Index offset = keys_offset;
  const Pickle keys(as_string_view(read_next_pickle(*legacy_stream_, offset)));
  const auto file_bytes = static_cast<Index>(fs::file_size(file_));
  for (const PickleValue* key : keys.get_root().items) {
    const auto element_bytes = element_bytes_by_key.extract(key->text);
    require(!element_bytes.empty(), "no tensor refers to the storage {:.100?}, or it is listed twice",
            key->text);
    std::array<char, sizeof(Index)> header{};
    offset += std::ssize(header);
    read_at(*legacy_stream_, offset - std::ssize(header), header);
    const auto element_count = std::bit_cast<Index>(header);
    require(offset <= file_bytes && element_count >= 0 &&
                element_count <= (file_bytes - offset) / element_bytes.mapped(),
            "the storage {:.100?} is cut short", key->text);
    legacy_storages_[key->text] = {offset, element_count * element_bytes.mapped()};
    offset += element_count * element_bytes.mapped();
  }
}

const PthContainer::FileRange& PthContainer::get_legacy_storage(const std::string& key) const {
  const auto storage = legacy_storages_.find(key);
  require(storage != legacy_storages_.end(), "the storage {:.100?} is missing", key);
  return storage->second;
}

Index PthContainer::get_storage_bytes(const std::string& key) const {
  return archive_ ? archive_->get_entry_bytes(prefix_ + "data/" + key) : get_legacy_storage(key).size_bytes;
}

void PthContainer::read_storage(const std::string& key, Index offset, Index size_bytes,
                                const std::function<void(std::string_view)>& consume) const {
  const Index storage_bytes = get_storage_bytes(key);
  require(offset + size_bytes <= storage_bytes,
          "a tensor needs {} bytes of the storage {:.100?}, which has {}", offset + size_bytes, key,
          storage_bytes);
  std::optional<ZipReader::Entry> entry;
  if (archive_) entry.emplace(*archive_, prefix_ + "data/" + key);
  Bytes buffer(std::min(kChunkBytes, storage_bytes));
  const auto read_range = [&](Index begin, Index end, bool is_requested) {
    for (; begin < end; begin += kChunkBytes) {
      const std::span chunk = std::span(buffer).first(std::min(kChunkBytes, end - begin));
      if (entry) {
        entry->read(begin, chunk);
      } else {
        require(read_at(*legacy_stream_, get_legacy_storage(key).offset + begin, chunk) == std::ssize(chunk),
                "the storage {:.100?} is cut short", key);
      }
      if (is_requested) consume({chunk.data(), chunk.size()});
    }
  };
  // A zip entry is read whole, so that its checksum is verified.
  if (entry) read_range(0, offset, false);
  read_range(offset, offset + size_bytes, true);
  if (entry) read_range(offset + size_bytes, storage_bytes, false);
}

void PthContainer::write_edited_copy(const PickleGraph& graph, PickleEditor editor,
                                     const fs::path& file) const {
  if (!archive_) {
    for (const Node id : list_persistent_ids(graph)) editor.truncate_tuple(id, kZipIdFieldCount);
  }
  const PickleEditor::Result pickle = editor.serialize();
  std::set<std::string> keys;
  for (const Node id : std::set(pickle.persistent_ids.begin(), pickle.persistent_ids.end())) {
    const std::vector<Node> fields = graph.get_children(id, Role::operand);
    require(fields.size() >= kZipIdFieldCount, "a persistent id has {} fields; expected {}", fields.size(),
            kZipIdFieldCount);
    keys.emplace(graph.get_text(fields[2]).value_or(""));
  }
  ZipWriter output(file, /*should_compress=*/false);
  output.add_buffers("archive/data.pkl", {pickle.bytes});
  output.add_buffers("archive/byteorder", {"little"});
  for (const std::string& key : keys) {
    if (archive_) {
      output.copy_entry("archive/data/" + key, *archive_, prefix_ + "data/" + key);
    } else {
      const FileRange& range = get_legacy_storage(key);
      output.add_file_range("archive/data/" + key, file_, range.offset, range.size_bytes);
    }
  }
  output.add_buffers("archive/version", {"3\n"});
  output.commit();
}

}  // namespace nnunet
