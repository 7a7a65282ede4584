// The two layouts of a .pth file: a zip, or, before PyTorch 1.6, five pickles followed by the storages.
#pragma once

#include "formats/pickle_editor.h"
#include "formats/zip.h"

namespace nnunet {

class PthContainer {
 public:
  // Calls `use_pickle` with the file's main pickle, whose memory is released afterwards.
  PthContainer(const fs::path& file,
               const std::function<void(const PthContainer&, const PickleGraph&)>& use_pickle);

  Index get_storage_bytes(const std::string& key) const;

  // Passes `size_bytes` bytes of the storage `key`, from `offset` on, to `consume` in chunks. Every chunk but
  // the last is a multiple of 8 bytes.
  void read_storage(const std::string& key, Index offset, Index size_bytes,
                    const std::function<void(std::string_view)>& consume) const;

  // Writes a zip-format file with the edited pickle and the storages that it still refers to.
  void write_edited_copy(const PickleGraph& graph, PickleEditor editor, const fs::path& file) const;

 private:
  struct FileRange {
    Index offset, size_bytes;
  };

  void locate_legacy_storages(const PickleGraph& graph, Index keys_offset);
  const FileRange& get_legacy_storage(const std::string& key) const;

  fs::path file_;
  std::optional<ZipReader> archive_;
  std::string prefix_;
  std::shared_ptr<std::ifstream> legacy_stream_;  // stays open, in case the file is replaced
  std::map<std::string, FileRange> legacy_storages_;
};

}  // namespace nnunet
