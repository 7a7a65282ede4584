// An image in its on-disk representation. Shared by the format back ends; other code uses image/io.h.
#pragma once

#include "formats/array.h"
#include "image/content_hash.h"
#include "image/io.h"

namespace nnunet {

// A segment of a 3D Slicer segmentation: the voxels of channel `layer` that have `value`.
struct StoredSegment {
  std::string name;
  int layer = 0;
  int value = 1;
};

struct StoredImage {
  Grid grid;
  Index channel_count = 1;
  bool is_interleaved = false;  // channels vary fastest, as with RGB
  bool is_color = false;
  ElementType type;
  double slope = 1;
  double intercept = 0;
  std::string warnings;   // header inconsistencies, for the log
  Bytes bytes;            // empty if only the header was read
  Index data_offset = 0;  // of the voxel data in `bytes`
  std::vector<StoredSegment> segments;
  std::optional<SuvConversion> suv_conversion;

  void add_warning(std::string_view text) { warnings.append(warnings.empty() ? "" : "; ").append(text); }
  std::string_view get_voxel_data() const { return as_string_view(bytes).substr(data_offset); }
  Index get_value_count() const {
    return compute_element_count(std::array{channel_count, grid.shape[0], grid.shape[1], grid.shape[2]});
  }
};

// A comma-separated list for a message. A long list is shortened to its first 20 names and a count.
std::string join_file_names(std::span<const std::string> names);

enum class ImageReadMode : std::uint8_t { header, image, mask };

// ITK and nibabel choose differently between the qform and the sform, and only ITK converts units.
enum class NiftiConvention : std::uint8_t { itk, nibabel };

// NIfTI has its own back end because ITK's rejects sheared transforms and NIfTI-2, accepts truncated files,
// cannot write a transform back unchanged, and decompresses several times slower.
StoredImage read_nifti(const fs::path& file, ImageReadMode read_mode, NiftiConvention convention,
                       HashingReader& file_reader);
void write_nifti(const fs::path& file, const Grid& grid, ElementType type, std::string_view voxels);

// These bypass ITK, which shifts a PNG's values by its sBIT chunk, and converts tiled and 1-bit TIFFs to
// 8-bit colour.
StoredImage read_png(const fs::path& file, ImageReadMode read_mode, HashingReader& file_reader);
StoredImage read_tiff(const ImageReader& reader, const fs::path& file, ImageReadMode read_mode,
                      HashingReader& file_reader);

// Reads through ITK, after patching headers and encodings that ITK would reject.
StoredImage read_nrrd(const fs::path& file, ImageReadMode read_mode, HashingReader& file_reader);

StoredImage read_with_itk(const fs::path& file, const std::string& extension, ImageReadMode read_mode,
                          HashingReader& file_reader);
void write_with_itk(const fs::path& file, const std::string& extension, const Grid& grid, ElementType type,
                    std::string_view voxels, int component_count);

// These two dispatch to the back end for the format of `file`.
StoredImage read_stored_image(const ImageReader& reader, const fs::path& file, ImageReadMode read_mode,
                              std::string* content_hash = nullptr);
void write_stored_image(const fs::path& file, Grid grid, ElementType type, std::string_view voxels,
                        int component_count = 1);

}  // namespace nnunet
