// Image file extensions, and the files that an image consists of.
#pragma once

#include "platform/files.h"

namespace nnunet {

// The extension in lower case, such as ".nii.gz", or "" if it is not that of a supported image format. DICOM
// files often have no extension; image/dicom.h detects them.
std::string get_image_extension(std::string_view file_name);
std::string require_image_extension(const fs::path& file);  // throws instead of returning ""

// True for PNG, BMP and TIFF.
bool is_raster_extension(const std::string& extension);

// The extension of the format's variant with the header and the voxels in one file, such as ".mha" for
// ".mhd". Only these variants can be written.
std::string get_single_file_extension(const std::string& extension);

// The JSON file with the spacing of a TIFF, or an empty path if `image` has none. case.json applies to both
// case.tif and case_0000.tif.
fs::path find_spacing_sidecar(const fs::path& image);

// `image` and its detached data file or spacing sidecar, if any; or all files of a DICOM series.
std::vector<fs::path> list_image_files(const fs::path& image);

// The value on the line of a text header that starts with `key`, or "".
std::string_view find_header_value(std::string_view header, std::string_view key);

}  // namespace nnunet
