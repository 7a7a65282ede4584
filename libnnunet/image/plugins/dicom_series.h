// The types and functions shared by the source files of the DICOM plug-in.
#pragma once

#include <gdcmReader.h>

#include <map>

#include "image/dicom.h"
#include "image/plugins/dicom_elements.h"
#include "image/plugins/dicom_suv.h"

namespace nnunet {

struct DicomPixelFormat {
  int bits_allocated = 16, bits_stored = 16;
  bool is_signed = false;
};

// A single-frame file, or one frame of a multi-frame file.
struct DicomSlice {
  fs::path file;
  Index frame_index = 0, frame_count = 1;
  Grid grid;
  bool has_pixel_spacing = false;
  DicomPixelFormat format;
  double slope = 1, intercept = 0;
  std::string series_uid, series_number, sop_class_uid, instance_uid;
  std::shared_ptr<const PetAttributes> pet_attributes;  // null unless the file is PET and states its units

  // The file's name, and the frame's number if it has several.
  std::string get_name() const;
};

// The parsed header of one file.
struct DicomFile {
  std::vector<DicomSlice> slices;
  std::string skip_reason;  // why there are no `slices`, as with a report, a localiser or a segmentation
  std::string error;        // why the pixel data is unsupported; ignored if the file is skipped
  bool is_capture = false;  // a screenshot, or a secondary capture without a position
};

using SkippedDicomFiles = std::map<std::string, std::vector<std::string>>;  // file names by reason

struct DicomSeries {
  Grid grid;
  std::vector<DicomSlice> slices;  // in order of z
  SkippedDicomFiles skipped_files;
};

// The byte range and encoding of the PixelData value within a file.
struct DicomPixelLayout {
  Index offset = 0, end = 0;
  bool is_encapsulated = false, is_big_endian = false;
  bool has_word_vr = false;  // the VR is OW
};

// dicom_layout.cpp. Both throw if an element's length exceeds the file or the enclosing element.
std::string read_dicom_header_bytes(const fs::path& file);
DicomPixelLayout locate_dicom_pixel_data(std::string_view bytes);

// dicom_header.cpp. The header is everything before the PixelData element.
void parse_dicom_bytes(gdcm::Reader& reader, std::string_view bytes);
DicomDataSet read_dicom_header(const fs::path& file);
DicomFile parse_dicom_file(const fs::path& file);

// dicom_pixels.cpp. The stored values of all frames of the file whose contents are `bytes`.
class DicomPixels {
 public:
  DicomPixels(Bytes bytes, const DicomSlice& slice);

  // Writes the frame of `slice` to `values`, with its slope and intercept applied.
  void read_frame(const DicomSlice& slice, std::span<float> values) const;

 private:
  void decompress(const DicomSlice& slice, const DicomPixelLayout& layout);

  Bytes bytes_;
  Index data_offset_ = 0;
  ElementType type_;
  int significant_bits_ = 0;
};

// Whether two files have equal rescaled values, given a slice of each. Multi-frame files must be
// byte-identical.
bool have_equal_values(const DicomSlice& first, const DicomSlice& second);

// dicom_stack.cpp. stack_slices throws unless the slices form one regular grid.
DicomSeries stack_slices(std::span<const fs::path> files);
std::string describe_skipped_files(const SkippedDicomFiles& skipped_files);
std::vector<fs::path> find_standalone_images(std::span<const fs::path> files, int dimension_count);

// dicom_seg.cpp.
void check_seg_source(std::span<const fs::path> files);
void write_seg(AtomicFile& output, std::span<const fs::path> files, const Mask& mask,
               std::span<const DicomSegment> segments);

}  // namespace nnunet
