// Parses the geometry, pixel format and rescaling of each slice from a DICOM file's header.
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <gdcmMediaStorage.h>
#include <gdcmTrace.h>

#include <spanstream>

#include "image/plugins/dicom_series.h"

namespace nnunet {
namespace {

using namespace tags;
using Tag = DicomDataSet::Tag;

constexpr Tag kImagerPixelSpacing = 0x0018'1164, kNominalScannedPixelSpacing = 0x0018'2010,
              kImagePlanePixelSpacing = 0x3002'0011, kFramePixelDataPropertiesSequence = 0x0028'9443,
              kDetectorInformationSequence = 0x0054'0022, kSliceVector = 0x0054'0080,
              kFloatPixelData = 0x7FE0'0008, kDoubleFloatPixelData = 0x7FE0'0009;

// Looks up a frame's attribute in the per-frame functional groups of an enhanced file, then in the shared
// functional groups, then at the top level of the header.
class FrameAttributes {
 public:
  explicit FrameAttributes(const DicomDataSet& header)
      : header_(header),
        shared_groups_(header.get_items(kSharedFunctionalGroups)),
        per_frame_groups_(header.get_items(kPerFrameFunctionalGroups)) {}

  // Empty if the attribute is missing.
  std::vector<double> get_numbers(Index frame_index, Tag group, Tag tag, std::size_t expected_count) const {
    std::vector<double> values;
    const std::string text = get_text(frame_index, group, tag);
    for (const std::string_view token : absl::StrSplit(text, '\\', absl::SkipWhitespace())) {
      double& number = values.emplace_back();
      require(absl::SimpleAtod(token, &number) && std::isfinite(number),
              "attribute ({:04X},{:04X}) is not a number", tag >> 16, tag & 0xFFFF);
    }
    require(values.empty() || values.size() == expected_count,
            "attribute ({:04X},{:04X}) has {} numbers; expected {}", tag >> 16, tag & 0xFFFF, values.size(),
            expected_count);
    return values;
  }

 private:
  std::string get_text(Index frame_index, Tag group, Tag tag) const {
    for (const auto& [groups, index] : {std::pair{&per_frame_groups_, frame_index}, {&shared_groups_, 0}}) {
      const auto items =
          index < std::ssize(*groups) ? (*groups)[index].get_items(group) : std::vector<DicomDataSet>();
      if (!items.empty()) return items[0].get_text(tag);
    }
    return header_.get_text(tag);
  }

  const DicomDataSet& header_;
  std::vector<DicomDataSet> shared_groups_, per_frame_groups_;
};

void read_rescaling(DicomSlice& slice, const FrameAttributes& attributes) {
  const auto slope = attributes.get_numbers(slice.frame_index, kPixelValueTransformationSequence,
                                            kRescaleSlope, 1),
             intercept = attributes.get_numbers(slice.frame_index, kPixelValueTransformationSequence,
                                                kRescaleIntercept, 1);
  if (!slope.empty() && slope[0] != 0) slice.slope = slope[0];
  if (!intercept.empty()) slice.intercept = intercept[0];
}

// Projection images may give only the spacing at the detector or on the scanned film.
void read_spacing(DicomSlice& slice, const FrameAttributes& attributes) {
  for (const Tag tag :
       {kPixelSpacing, kImagerPixelSpacing, kImagePlanePixelSpacing, kNominalScannedPixelSpacing}) {
    const auto spacing = attributes.get_numbers(
        slice.frame_index, tag == kPixelSpacing ? kPixelMeasuresSequence : kFramePixelDataPropertiesSequence,
        tag, 2);
    slice.has_pixel_spacing = !spacing.empty() && std::ranges::min(spacing) > 0;
    if (!slice.has_pixel_spacing) continue;
    std::ranges::copy(spacing, &slice.grid.spacing[1]);
    break;
  }
  const auto thickness =
      attributes.get_numbers(slice.frame_index, kPixelMeasuresSequence, kSliceThickness, 1);
  if (!thickness.empty() && thickness[0] > 0) slice.grid.spacing[0] = thickness[0];
}

void read_pose(DicomSlice& slice, const FrameAttributes& attributes) {
  Grid& grid = slice.grid;
  const auto position = attributes.get_numbers(slice.frame_index, kPlanePositionSequence, kImagePosition, 3),
             cosines =
                 attributes.get_numbers(slice.frame_index, kPlaneOrientationSequence, kImageOrientation, 6);
  grid.has_position = !position.empty() && !cosines.empty();
  grid.dimension_count = grid.has_position ? 3 : 2;
  if (!grid.has_position) return;
  require(slice.has_pixel_spacing, "PixelSpacing (0028,0030) is missing or not positive");
  auto& [z, y, x] = grid.directions;
  std::ranges::copy(position, grid.origin.begin());
  std::copy_n(cosines.begin(), 3, x.begin());
  std::copy_n(cosines.begin() + 3, 3, y.begin());
  for (int i = 0; i < 3; ++i) z[i] = x[(i + 1) % 3] * y[(i + 2) % 3] - x[(i + 2) % 3] * y[(i + 1) % 3];
  require(std::abs(std::hypot(z[0], z[1], z[2]) - 1) < 0.01,
          "the row and column vectors of ImageOrientationPatient (0020,0037) are not orthonormal: their "
          "cross product has length {:.4g}; expected 1",
          std::hypot(z[0], z[1], z[2]));
  check_grid(grid);
}

// A reconstructed SPECT volume has one pose, which is that of its first slice. The others follow along the
// normal at SpacingBetweenSlices, which may be negative.
void read_spect_poses(std::span<DicomSlice> slices, const DicomDataSet& header,
                      const FrameAttributes& attributes) {
  const std::vector<DicomDataSet> detectors = header.get_items(kDetectorInformationSequence);
  const bool has_detector_pose = !detectors.empty() && !detectors[0].get_text(kImagePosition).empty();
  const FrameAttributes pose_attributes(has_detector_pose ? detectors[0] : header);
  const auto slice_spacing = attributes.get_numbers(0, kPixelMeasuresSequence, kSpacingBetweenSlices, 1);
  require(!slice_spacing.empty() || slices.size() == 1,
          "the SPECT volume lacks SpacingBetweenSlices (0018,0088)");
  for (DicomSlice& slice : slices) {
    read_pose(slice, pose_attributes);
    if (slice_spacing.empty()) continue;
    const Index slice_number = header.get_unsigned_short(kSliceVector, slice.frame_index);
    const double distance =
        slice_spacing[0] * static_cast<double>(slice_number > 0 ? slice_number - 1 : slice.frame_index);
    for (int i = 0; i < 3; ++i) slice.grid.origin[i] += distance * slice.grid.directions[0][i];
  }
}

DicomPixelFormat read_pixel_format(const DicomDataSet& header) {
  require(!header.get_text(kImageType).contains("MOSAIC"),
          "the image is a mosaic, with many slices in one frame; convert it to NIfTI, as dcm2niix does");
  const std::string photometric = header.get_text(kPhotometricInterpretation);
  require(photometric == "MONOCHROME2" && header.get_unsigned_short(kSamplesPerPixel) <= 1,
          "PhotometricInterpretation is {:.16?}; only MONOCHROME2 pixels are supported", photometric);
  require(header.get_items(kModalityLutSequence).empty(), "ModalityLUTSequence (0028,3000) is not supported");
  require(!header.has_element(kFloatPixelData) && !header.has_element(kDoubleFloatPixelData),
          "floating-point pixel data is not supported");
  const Index bits_allocated = header.get_unsigned_short(kBitsAllocated),
              bits_stored =
                  header.has_element(kBitsStored) ? header.get_unsigned_short(kBitsStored) : bits_allocated,
              high_bit = header.get_unsigned_short(kHighBit);
  require((bits_allocated == 8 || bits_allocated == 16 || bits_allocated == 32) && bits_stored >= 1 &&
              bits_stored <= bits_allocated,
          "BitsAllocated {} with BitsStored {} is not supported; expected 8, 16 or 32 allocated bits",
          bits_allocated, bits_stored);
  // Decoders disagree on whether such samples are shifted.
  require(high_bit < bits_stored || bits_stored == bits_allocated,
          "HighBit {} with BitsStored {} is not supported; expected HighBit {}", high_bit, bits_stored,
          bits_stored - 1);
  return {static_cast<int>(bits_allocated), static_cast<int>(bits_stored),
          header.get_unsigned_short(kPixelRepresentation) == 1};
}

void read_slices(std::vector<DicomSlice>& slices, const DicomDataSet& header) {
  const FrameAttributes attributes(header);
  const std::vector<double> frame_count_values =
      attributes.get_numbers(0, kNumberOfFrames, kNumberOfFrames, 1);
  const double frame_count = frame_count_values.empty() ? 1 : frame_count_values[0];
  require(frame_count >= 1 && frame_count <= 1 << 16, "NumberOfFrames is {}; expected 1 to 65536",
          frame_count);
  slices[0].frame_count = static_cast<Index>(frame_count);
  if (auto pet_attributes = read_pet_attributes(header))
    slices[0].pet_attributes = std::make_shared<PetAttributes>(std::move(*pet_attributes));
  slices.resize(slices[0].frame_count, DicomSlice(slices[0]));
  const bool is_spect = header.get_text(kModality) == "NM" && header.get_text(kImageType).contains("RECON") &&
                        !header.has_element(kPerFrameFunctionalGroups);
  for (Index frame_index = 0; frame_index < std::ssize(slices); ++frame_index) {
    slices[frame_index].frame_index = frame_index;
    read_rescaling(slices[frame_index], attributes);
    read_spacing(slices[frame_index], attributes);
    if (!is_spect) read_pose(slices[frame_index], attributes);
  }
  if (is_spect) read_spect_poses(slices, header, attributes);
}

}  // namespace

std::string DicomSlice::get_name() const {
  const std::string name = file.filename().string();
  return frame_count == 1 ? name : fmt::format("frame {} of {}", frame_index + 1, name);
}

void parse_dicom_bytes(gdcm::Reader& reader, std::string_view bytes) {
  static std::once_flag disable_tracing_flag;  // GDCM's warnings would print attribute values
  std::call_once(disable_tracing_flag, [] {
    gdcm::Trace::WarningOff();
    gdcm::Trace::ErrorOff();
  });
  std::ispanstream stream(bytes);
  reader.SetStream(stream);
  require(reader.Read(), "the file is damaged, or not DICOM");
}

DicomDataSet read_dicom_header(const fs::path& file) {
  gdcm::Reader reader;
  parse_dicom_bytes(reader, read_dicom_header_bytes(file));
  return {reader.GetFile().GetDataSet()};
}

DicomFile parse_dicom_file(const fs::path& file) {
  const DicomDataSet header = read_dicom_header(file);
  const std::string image_type = header.get_text(kImageType), modality = header.get_text(kModality),
                    sop_class_uid = header.get_text(kSopClassUid);
  const Shape shape{1, header.get_unsigned_short(kRows), header.get_unsigned_short(kColumns)};
  if (modality == "SEG") return {.skip_reason = "segmentation"};
  if (modality == "RTDOSE") return {.skip_reason = "dose"};
  if (image_type.contains("LOCALIZER")) return {.skip_reason = "localiser"};
  if (compute_voxel_count(shape) == 0) {
    require(!modality.empty() &&
                !gdcm::MediaStorage::IsImage(gdcm::MediaStorage::GetMSType(sop_class_uid.c_str())),
            "Rows or Columns is 0 or missing: the file is truncated, or has no pixels");
    return {.skip_reason = "no image"};
  }

  DicomFile result;
  result.slices.push_back({.file = file,
                           .grid = {.shape = shape, .dimension_count = 2, .has_position = false},
                           .series_uid = header.get_text(kSeriesInstanceUid),
                           .series_number = header.get_text(kSeriesNumber),
                           .sop_class_uid = sop_class_uid,
                           .instance_uid = header.get_text(kSopInstanceUid)});
  try {
    read_slices(result.slices, header);
    const DicomPixelFormat format = read_pixel_format(header);
    for (DicomSlice& slice : result.slices) slice.format = format;
  } catch (const Error& error) {
    result.error = error.what();
  }
  const bool is_secondary_capture = (sop_class_uid + ".").starts_with("1.2.840.10008.5.1.4.1.1.7.");
  result.is_capture =
      image_type.contains("SCREEN") ||
      (is_secondary_capture && !header.has_element(kImagePosition) && !result.slices[0].grid.has_position);
  return result;
}

}  // namespace nnunet
