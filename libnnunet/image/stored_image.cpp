// Selects the back end for a file's format, and applies the validation common to all formats.
#include "image/stored_image.h"

#include <fmt/ranges.h>

#include <climits>

#include "formats/json.h"
#include "image/dicom.h"

namespace nnunet {
namespace {

void apply_raster_geometry(const ImageReader& reader, const fs::path& file, StoredImage& image,
                           HashingReader& file_reader) {
  Grid& grid = image.grid;
  if (!reader.is_itk()) {
    grid = {.shape = grid.shape, .dimension_count = grid.shape[0] > 1 ? 3 : 2, .has_position = false};
    if (grid.dimension_count == 2) return;
  }
  const fs::path sidecar = find_spacing_sidecar(file);
  if (sidecar.empty()) {
    if (grid.dimension_count == 2) return;
    const std::string name = fs::path(file).replace_extension(".json").filename().string();
    return image.add_warning(grid.spacing == Spacing{1, 1, 1}
                                 ? fmt::format("there is no {}, so a spacing of 1 is assumed", name)
                                 : fmt::format("there is no {}, so a spacing of {::.4g} (z, y, x) is assumed",
                                               name, grid.spacing));
  }
  with_error_context(sidecar.string(), [&] {
    const Json json = parse_json(as_string_view(file_reader.read_file(sidecar)));
    if (grid.dimension_count == 2 && !json.contains("spacing")) return;  // metadata for another program
    const auto spacing = get_json_field<std::vector<double>>(json, "spacing");
    require(spacing.size() == 3 || std::ssize(spacing) == grid.dimension_count,
            "\"spacing\" has {} values; expected {}", spacing.size(), grid.dimension_count);
    std::ranges::copy_backward(spacing, grid.spacing.end());
  });
}

StoredImage read_by_extension(const ImageReader& reader, const fs::path& file, const std::string& extension,
                              ImageReadMode read_mode, HashingReader& file_reader) {
  require(fs::is_regular_file(file), "the file is missing");
  const std::string format = get_single_file_extension(extension);
  if (format.starts_with(".nii"))
    return read_nifti(file, read_mode, reader.is_nibabel() ? NiftiConvention::nibabel : NiftiConvention::itk,
                      file_reader);
  if (format == ".png") return read_png(file, read_mode, file_reader);
  if (format.starts_with(".tif")) return read_tiff(reader, file, read_mode, file_reader);
  return format == ".nrrd" ? read_nrrd(file, read_mode, file_reader)
                           : read_with_itk(file, format, read_mode, file_reader);
}

// The limits of a format's header and of ITK's writer for it. Formats that are not listed have none.
struct FormatLimits {
  std::string_view extension;
  Index max_slice_count;
  Index max_axis_length;
  Index max_voxel_count;
  int max_label;
};

constexpr std::array<FormatLimits, 5> kFormatLimits{
    {{".png", 1, 1'000'000, kMaxElementCount, UINT16_MAX},
     {".bmp", 1, INT32_MAX, INT32_MAX, UINT8_MAX},
     {".gipl", UINT16_MAX, UINT16_MAX, kMaxElementCount, UINT16_MAX},
     {".tif", UINT16_MAX, INT32_MAX, kMaxElementCount, UINT16_MAX},
     {".tiff", UINT16_MAX, INT32_MAX, kMaxElementCount, UINT16_MAX}}};

void check_format_limits(const FormatLimits& limits, const Grid& grid, int max_label) {
  const std::string_view extension = limits.extension;
  require(grid.shape[0] == 1 || limits.max_slice_count > 1,
          "{} cannot hold a 3D image with {} slices; use .nii.gz or .tif", extension, grid.shape[0]);
  require(grid.shape[0] <= limits.max_slice_count,
          "{} cannot hold {} slices, as its maximum is {}; use .nii.gz", extension, grid.shape[0],
          limits.max_slice_count);
  require(std::ranges::max(grid.shape) <= limits.max_axis_length, ErrorCode::limit_exceeded,
          "{} cannot hold the shape {}, as an axis has at most {} voxels; use .nii.gz", extension, grid.shape,
          limits.max_axis_length);
  require(compute_voxel_count(grid.shape) <= limits.max_voxel_count,
          "{} cannot hold the shape {}, which has over {} voxels; use .nii.gz", extension, grid.shape,
          limits.max_voxel_count);
  require(max_label <= limits.max_label,
          "{} cannot hold the label value {}, as its maximum is {}; use .png or .tif", extension, max_label,
          limits.max_label);
}

// ITK's MetaImage writer replaces an extension that is not in lower case, and writes two files.
void write_single_file_with_itk(const fs::path& file, const std::string& extension, const Grid& grid,
                                ElementType type, std::string_view voxels, int component_count) {
  if (file.extension() == extension)
    return write_with_itk(file, extension, grid, type, voxels, component_count);
  const ScratchDirectory scratch_directory(fs::absolute(file).parent_path());
  const fs::path lower_case_file = scratch_directory.get_path() / ("image" + extension);
  write_with_itk(lower_case_file, extension, grid, type, voxels, component_count);
  fs::rename(lower_case_file, file);
}

}  // namespace

std::string join_file_names(std::span<const std::string> names) {
  constexpr std::size_t kMaxShownCount = 20;
  if (names.size() <= kMaxShownCount) return fmt::to_string(fmt::join(names, ", "));
  return fmt::format("{} and {} more", fmt::join(names.first(kMaxShownCount), ", "),
                     names.size() - kMaxShownCount);
}

StoredImage read_stored_image(const ImageReader& reader, const fs::path& file, ImageReadMode read_mode,
                              std::string* content_hash) {
  HashingReader file_reader(content_hash != nullptr);
  const bool is_dicom_image = is_dicom(file);
  const std::string extension = is_dicom_image ? "" : require_image_extension(file);
  StoredImage image = is_dicom_image ? read_dicom(file, read_mode, file_reader)
                                     : read_by_extension(reader, file, extension, read_mode, file_reader);
  if (is_raster_extension(extension)) apply_raster_geometry(reader, file, image, file_reader);
  check_grid(image.grid);
  require(image.get_value_count() > 0, "the image has no voxels: shape {} with {} channels", image.grid.shape,
          image.channel_count);
  if (content_hash != nullptr) *content_hash = file_reader.compute_image_hash(file);
  return image;
}

std::vector<fs::path> list_written_files(const fs::path& file, const Grid& grid) {
  if (grid.dimension_count == 2 || !get_image_extension(file.filename().string()).starts_with(".tif"))
    return {file};
  return {file, fs::path(file).replace_extension(".json")};
}

void check_writable(const fs::path& file, const Grid& grid, int max_label) {
  with_error_context(file.string(), [&] {
    const std::string extension = require_image_extension(file);
    require(get_single_file_extension(extension) == extension, "cannot write the two-file format {}; use {}",
            extension, get_single_file_extension(extension));
    const auto* limits = std::ranges::find(kFormatLimits, extension, &FormatLimits::extension);
    if (limits != kFormatLimits.end()) check_format_limits(*limits, grid, max_label);
    for (const fs::path& output : list_written_files(file, grid)) {
      constexpr std::size_t kMaxNameLength = NAME_MAX - 10;  // AtomicFile's temporary name is 10 bytes longer
      const std::size_t name_length = output.filename().string().size();
      require(name_length <= kMaxNameLength, ErrorCode::limit_exceeded,
              "the file name has {} bytes; the limit is {}", name_length, kMaxNameLength);
      require(!fs::is_directory(output), "{} is a directory", output.string());
    }
  });
}

void write_stored_image(const fs::path& file, Grid grid, ElementType type, std::string_view voxels,
                        int component_count) {
  check_writable(file, grid);
  with_error_context(file.string(), [&] {
    const std::string extension = require_image_extension(file);
    if (extension.starts_with(".nii")) return write_nifti(file, grid, type, voxels);
    const std::vector<fs::path> output_files = list_written_files(file, grid);
    if (is_raster_extension(extension) && output_files.size() == 1)
      grid = {.shape = grid.shape, .spacing = grid.spacing, .dimension_count = 2};
    AtomicFile output(file);
    write_single_file_with_itk(output.get_temporary_path(), extension, grid, type, voxels, component_count);
    // Verifies the file by reading it back, because several of ITK's writers ignore write errors.
    const StoredImage written_image =
        with_error_context("cannot read back the written file; is the disk full?", [&] {
          HashingReader file_reader(false);
          return read_by_extension({}, output.get_temporary_path(), extension, ImageReadMode::mask,
                                   file_reader);
        });
    require(written_image.channel_count != component_count || written_image.get_voxel_data() == voxels,
            "the voxels read back differ from those written; is the disk full?");
    if (output_files.size() > 1) write_json(output_files[1], {{"spacing", grid.spacing}});
    output.commit();
  });
}

}  // namespace nnunet
