#include "model_archive/checkpoint_files.h"

#include "formats/pth.h"
#include "formats/safetensors.h"

namespace nnunet {

bool is_safetensors_file(const fs::path& file) { return file.extension() == ".safetensors"; }

bool is_checkpoint_file(const fs::path& file) {
  return file.extension() == ".pth" || is_safetensors_file(file);
}

fs::path get_other_format_path(const fs::path& file) {
  if (!is_checkpoint_file(file)) return file;
  return fs::path(file).replace_extension(is_safetensors_file(file) ? ".pth" : ".safetensors");
}

fs::path resolve_checkpoint_file(const fs::path& file) {
  return !fs::exists(file) && fs::exists(get_other_format_path(file)) ? get_other_format_path(file) : file;
}

std::unique_ptr<TensorSource> open_checkpoint_source(
    const fs::path& file, const std::function<Pickle(const PickleGraph&)>& decode) {
  if (is_safetensors_file(file)) return std::make_unique<SafetensorsReader>(file);
  return std::make_unique<PthReader>(file, decode);
}

}  // namespace nnunet
