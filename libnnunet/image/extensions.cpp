#include "image/extensions.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/text.h"
#include "formats/gzip.h"
#include "image/dicom.h"

namespace nnunet {
namespace {

constexpr std::array kImageExtensions{".nii.gz", ".nii",  ".hdr.gz", ".hdr", ".nrrd", ".nhdr", ".mha",
                                      ".mhd",    ".gipl", ".png",    ".bmp", ".tif",  ".tiff"};

fs::path find_paired_img_file(const fs::path& header_file, const std::string& extension) {
  const std::string name = header_file.string();
  const std::size_t extension_offset = name.size() - extension.size();
  const std::string uncompressed_path =
      name.substr(0, extension_offset) + (name[extension_offset + 1] == 'H' ? ".IMG" : ".img");
  const std::string same_suffix_path = uncompressed_path + name.substr(extension_offset + 4);
  return fs::exists(same_suffix_path)    ? same_suffix_path
         : fs::exists(uncompressed_path) ? uncompressed_path
                                         : uncompressed_path + ".gz";
}

fs::path find_detached_data_file(const fs::path& header_file) {
  const std::string header_text = read_file_prefix(header_file, 1 << 16);
  for (const char* key : {"ElementDataFile", "data file", "datafile"}) {
    if (const auto name = find_header_value(header_text, key); !name.empty())
      return header_file.parent_path() / name;
  }
  return {};
}

}  // namespace

std::string get_image_extension(std::string_view file_name) {
  const std::string name = to_lower_case(file_name);
  const auto* extension = std::ranges::find_if(
      kImageExtensions, [&](const char* candidate) { return name.ends_with(candidate); });
  return extension == kImageExtensions.end() ? "" : *extension;
}

std::string require_image_extension(const fs::path& file) {
  std::string extension = get_image_extension(file.filename().string());
  require(!extension.empty(), "{:?} has no supported image extension; expected one of {}",
          file.filename().string(), fmt::join(kImageExtensions, " "));
  return extension;
}

bool is_raster_extension(const std::string& extension) {
  return extension == ".png" || extension == ".bmp" || extension.starts_with(".tif");
}

std::string get_single_file_extension(const std::string& extension) {
  if (extension.starts_with(".hdr")) return ".nii" + extension.substr(4);
  return extension == ".nhdr" ? ".nrrd" : extension == ".mhd" ? ".mha" : extension;
}

fs::path find_spacing_sidecar(const fs::path& image) {
  if (!get_image_extension(image.filename().string()).starts_with(".tif")) return {};
  const std::string stem = image.stem().string();
  const bool has_channel_suffix = stem.size() > 5 && stem[stem.size() - 5] == '_';
  for (const std::string& name : {stem, stem.substr(0, stem.size() - (has_channel_suffix ? 5 : 0))}) {
    fs::path sidecar = image.parent_path() / (name + ".json");
    if (std::error_code error; fs::is_regular_file(sidecar, error)) return sidecar;
  }
  return {};
}

std::vector<fs::path> list_image_files(const fs::path& image) {
  if (fs::is_directory(image)) return list_dicom_files(image);
  if (const fs::path sidecar = find_spacing_sidecar(image); !sidecar.empty()) return {image, sidecar};
  const std::string extension = get_image_extension(image.filename().string());
  if (get_single_file_extension(extension) == extension) return {image};
  const fs::path data_file =
      extension.starts_with(".hdr") ? find_paired_img_file(image, extension) : find_detached_data_file(image);
  std::error_code error_code;
  if (!fs::is_regular_file(data_file, error_code)) return {image};
  return {image, data_file};
}

std::string_view find_header_value(std::string_view header, std::string_view key) {
  const auto key_offset = header.find("\n" + std::string(key));
  if (key_offset == std::string_view::npos) return {};
  header.remove_prefix(key_offset + 1 + key.size());
  header = header.substr(0, header.find('\n'));
  header.remove_prefix(std::min(header.size(), header.find_first_not_of(" \t:=")));
  return header.substr(0, header.find_last_not_of(" \r") + 1);
}

}  // namespace nnunet
