// Reading DICOM series and writing DICOM SEG. GDCM is slow to load, so the implementation is a plug-in.
#pragma once

#include "image/stored_image.h"

namespace nnunet {

// Detects DICOM by the file's extension or first bytes, with or without a preamble.
bool is_dicom_file(const fs::path& file);

// True if `image` is a DICOM file or a directory, which is assumed to hold a series.
inline bool is_dicom(const fs::path& image) { return fs::is_directory(image) || is_dicom_file(image); }

// Lists the DICOM files in a directory recursively. For any other path, returns that path.
std::vector<fs::path> list_dicom_files(const fs::path& file_or_directory);

// Reads one series of parallel, evenly spaced slices, sorted by position, with RescaleSlope and
// RescaleIntercept applied. Throws for any other input.
StoredImage read_dicom(const fs::path& series_path, ImageReadMode read_mode, HashingReader& file_reader);

// If each image among the DICOM `files` is a complete scan for a model with `dimension_count` (2 or 3)
// dimensions, as radiographs are, returns the files that contain an image. Returns an empty list if they are
// slices of a series, or fewer than two.
std::vector<fs::path> find_standalone_dicom_images(std::span<const fs::path> files, int dimension_count);

struct DicomSegment {
  std::string name;
  std::vector<int> labels;
};

// Throws if `series_path` lacks an attribute that write_dicom_seg needs. Reads only headers.
void check_dicom_seg_source(const fs::path& series_path);

// The SEG belongs to the study of `series_path`, so it contains that patient's identifying attributes.
void write_dicom_seg(const fs::path& file, const Mask& mask, const ImageGeometry& geometry,
                     const fs::path& series_path, std::span<const DicomSegment> segments);

struct DicomPluginApi {
  StoredImage (*read_series)(std::span<const fs::path> files, ImageReadMode read_mode,
                             HashingReader& file_reader);
  std::vector<fs::path> (*find_standalone_images)(std::span<const fs::path> files, int dimension_count);
  void (*check_seg_source)(std::span<const fs::path> files);
  void (*write_seg)(AtomicFile& output, std::span<const fs::path> files, const Mask& mask,
                    std::span<const DicomSegment> segments);
};

}  // namespace nnunet
