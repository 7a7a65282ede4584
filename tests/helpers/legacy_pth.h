// Writes the layout that torch.save used before PyTorch 1.6.
#pragma once

#include "formats/pth.h"

namespace nnunet {

// `zip_file` must come from PthWriter and hold only float tensors.
inline std::string convert_to_legacy_pth(const fs::path& zip_file) {
  using namespace std::string_literals;
  const ZipReader archive(zip_file);
  // A legacy persistent id has a sixth field, which is None.
  std::string pickle(as_string_view(archive.read("archive/data.pkl")));
  for (std::size_t offset = 0; (offset = pickle.find("tQ\x8a", offset)) != std::string::npos; offset += 2)
    pickle.insert(offset, "N");
  Json keys = Json::array();
  std::string storages;
  for (const std::string& name : archive.list_entry_names()) {
    if (!name.starts_with("archive/data/")) continue;
    keys.push_back(fs::path(name).filename().string());
    storages.append(as_byte_view(std::array{archive.get_entry_bytes(name) / 4}))
        .append(as_string_view(archive.read(name)));
  }
  return "\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19."s +
         PickleWriter().write_value(1001).finish() +
         PickleWriter().write_value({{"little_endian", true}}).finish() + pickle +
         PickleWriter().write_value(keys).finish() + storages;
}

}  // namespace nnunet
