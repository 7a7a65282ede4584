#include "image/dicom.h"

#include <algorithm>
#include <fstream>
#include <functional>

#include "base/text.h"
#include "platform/plugin.h"

namespace nnunet {

namespace {

// Without a preamble, a file starts with elements of group 0002 or 0008, in ascending order of their tags.
bool starts_with_dicom_elements(std::string_view bytes) {
  constexpr int kCheckedElementCount = 3;
  const bool is_big_endian = bytes.starts_with(std::string_view("\0\10", 2));
  const auto read_number = [&](std::size_t offset, int width) {
    std::array<Index, 1> number{};
    convert_elements<Index>({'u', width, is_big_endian}, bytes.substr(offset), number);
    return number[0];
  };
  Index previous_tag = -1;
  for (int index = 0; index < kCheckedElementCount; ++index) {
    if (bytes.size() < 12) return false;
    const Index group = read_number(0, 2), tag = group << 16 | read_number(2, 2);
    if ((group != 2 && group != 8) || tag <= std::exchange(previous_tag, tag)) return false;
    const std::string_view vr = bytes.substr(4, 2);
    const bool has_vr = std::ranges::all_of(vr, [](char letter) { return letter >= 'A' && letter <= 'Z'; });
    const std::size_t element_bytes =
        !has_vr ? 8 + read_number(4, 4)
                : (vr == "OB" || vr == "UN" ? 12 + read_number(8, 4) : 8 + read_number(6, 2));
    bytes.remove_prefix(std::min(element_bytes, bytes.size()));
  }
  return true;
}

// Sorted by path. Skips files and directories whose name starts with a dot.
std::vector<fs::path> list_files_recursively(const fs::path& directory) {
  std::vector<fs::path> files;
  for (fs::recursive_directory_iterator entry(directory, fs::directory_options::skip_permission_denied), end;
       entry != end; ++entry) {
    if (entry->path().filename().string().starts_with('.')) {
      entry.disable_recursion_pending();
    } else if (std::error_code error; !entry->is_directory(error)) {
      files.push_back(entry->path());
    }
  }
  std::ranges::sort(files);
  return files;
}

}  // namespace

bool is_dicom_file(const fs::path& file) {
  const std::string name = to_lower_case(file.filename().string());
  if (name == "dicomdir" || !get_image_extension(name).empty() || !fs::is_regular_file(file)) return false;
  if (name.ends_with(".dcm")) return true;
  std::string file_prefix(512, '\0');
  file_prefix.resize(
      std::ifstream(file, std::ios::binary).read(file_prefix.data(), std::ssize(file_prefix)).gcount());
  return (file_prefix.size() >= 132 && file_prefix.compare(128, 4, "DICM") == 0) ||
         starts_with_dicom_elements(file_prefix);
}

std::vector<fs::path> list_dicom_files(const fs::path& file_or_directory) {
  if (!fs::is_directory(file_or_directory)) return {file_or_directory};
  std::vector<fs::path> files = list_files_recursively(file_or_directory);
  std::erase_if(files, std::not_fn(is_dicom_file));
  return files;
}

StoredImage read_dicom(const fs::path& series_path, ImageReadMode read_mode, HashingReader& file_reader) {
  const std::vector<fs::path> instance_files = list_dicom_files(series_path);
  StoredImage image = get_plugin<DicomPluginApi>("dicom").read_series(instance_files, read_mode, file_reader);
  if (read_mode == ImageReadMode::header || !fs::is_directory(series_path)) return image;
  std::vector<std::string> non_dicom_names;
  for (const fs::path& file : list_files_recursively(series_path)) {
    if (!std::ranges::binary_search(instance_files, file))
      non_dicom_names.push_back(file.filename().string());
  }
  if (!non_dicom_names.empty())
    image.add_warning(fmt::format("skipped {} (not DICOM)", join_file_names(non_dicom_names)));
  return image;
}

std::vector<fs::path> find_standalone_dicom_images(std::span<const fs::path> files, int dimension_count) {
  if (files.size() < 2) return {};
  return get_plugin<DicomPluginApi>("dicom").find_standalone_images(files, dimension_count);
}

void check_dicom_seg_source(const fs::path& series_path) {
  get_plugin<DicomPluginApi>("dicom").check_seg_source(list_dicom_files(series_path));
}

void write_dicom_seg(const fs::path& file, const Mask& mask, const ImageGeometry& geometry,
                     const fs::path& series_path, std::span<const DicomSegment> segments) {
  const Mask reordered_mask =
      geometry.axis_order == AxisOrder{} ? Mask() : reorder_axes(mask, geometry.axis_order.get_inverse());
  AtomicFile output(file);
  get_plugin<DicomPluginApi>("dicom").write_seg(output, list_dicom_files(series_path),
                                                reordered_mask.empty() ? mask : reordered_mask, segments);
  output.commit();
}

}  // namespace nnunet
