// Writes a binary Segmentation object (DICOM PS3.3, A.51), with one frame for each segment and slice in which
// that segment occurs.

#include <fmt/ranges.h>
#include <gdcmExplicitDataElement.h>
#include <gdcmSwapper.h>
#include <gdcmUIDGenerator.h>

#include <fmt/chrono.h>

#include <bit>
#include <map>

#include "base/version.h"
#include "image/plugins/dicom_series.h"
#include "platform/system.h"

namespace nnunet {
namespace {

using namespace tags;
using gdcm::VR;
using DataSet = DicomDataSet;

constexpr DataSet::Tag kSpecificCharacterSet = 0x0008'0005, kStudyInstanceUid = 0x0020'000D,
                       kSegmentIdentificationSequence = 0x0062'000A, kReferencedSegmentNumber = 0x0062'000B,
                       kDimensionOrganizationUid = 0x0020'9164;

std::string generate_uid() { return gdcm::UIDGenerator().Generate(); }

bool is_ascii(std::string_view text) {
  return std::ranges::all_of(text, [](unsigned char byte) { return byte < 0x80 && byte != 0x1B; });
}

template <class Values>
std::string format_decimal_strings(const Values& values) {
  return fmt::format("{:.9g}", fmt::join(values, "\\"));
}

DataSet make_code_item(const char* value, const char* scheme, const char* meaning) {
  return DataSet()
      .add_element(0x0008'0100, VR::SH, value)
      .add_element(0x0008'0102, VR::SH, scheme)
      .add_element(0x0008'0104, VR::LO, meaning);
}

DataSet make_instance_reference(const DicomSlice& slice) {
  return DataSet()
      .add_element(0x0008'1150, VR::UI, slice.sop_class_uid)
      .add_element(0x0008'1155, VR::UI, slice.instance_uid);
}

// Copies the patient and study attributes. SpecificCharacterSet is UTF-8 if they are all ASCII, and otherwise
// that of `source`.
DataSet copy_study_attributes(const DataSet& source) {
  constexpr std::array<std::pair<DataSet::Tag, DataSet::ValueRepresentation>, 12> kCopiedAttributes{
      {{0x0008'0020, VR::DA},
       {0x0008'0030, VR::TM},
       {0x0008'0050, VR::SH},
       {0x0008'0090, VR::PN},
       {0x0010'0010, VR::PN},
       {0x0010'0020, VR::LO},
       {0x0010'0030, VR::DA},
       {0x0010'0040, VR::CS},
       {kStudyInstanceUid, VR::UI},
       {0x0020'0010, VR::SH},
       {kFrameOfReferenceUid, VR::UI},
       {0x0020'1040, VR::LO}}};
  DataSet seg;
  bool is_all_ascii = true;
  for (const auto& [tag, vr] : kCopiedAttributes) {
    seg.add_element(tag, vr, source.get_text(tag));
    is_all_ascii = is_all_ascii && is_ascii(source.get_text(tag));
  }
  return seg.add_element(kSpecificCharacterSet, VR::CS,
                         is_all_ascii ? "ISO_IR 192" : source.get_text(kSpecificCharacterSet));
}

// Converts `name` to a valid LO value: at most 64 bytes, with no backslash or control character.
std::string make_segment_label(std::string name, bool is_utf8) {
  std::size_t end = std::min<std::size_t>(name.size(), 64);
  while (end > 0 && (name[end] & 0xC0) == 0x80) --end;
  name.resize(end);
  std::ranges::replace_if(
      name, [&](unsigned char byte) { return byte < ' ' || byte == '\\' || (byte >= 0x80 && !is_utf8); },
      '?');
  return name.empty() ? "unnamed" : name;
}

void add_object_attributes(DataSet& seg, const DataSet& source, const Shape& shape) {
  const std::tm creation_time = get_local_time();
  seg.add_element(kSopClassUid, VR::UI, "1.2.840.10008.5.1.4.1.1.66.4")
      .add_element(kSopInstanceUid, VR::UI, generate_uid());
  seg.add_element(kModality, VR::CS, "SEG").add_element(kImageType, VR::CS, "DERIVED\\PRIMARY");
  seg.add_element(kSeriesInstanceUid, VR::UI, generate_uid()).add_element(kSeriesNumber, VR::IS, "9000");
  seg.add_element(0x0008'103E, VR::LO, "nnU-Net segmentation");  // SeriesDescription
  seg.add_element(0x0020'0013, VR::IS, "1");                     // InstanceNumber
  seg.add_element(0x0008'0023, VR::DA, fmt::format("{:%Y%m%d}", creation_time))
      .add_element(0x0008'0033, VR::TM, fmt::format("{:%H%M%S}", creation_time));
  seg.add_element(0x0008'0070, VR::LO, "nnU-Net in C++")
      .add_element(0x0008'1090, VR::LO, "nnunet_predict");  // equipment
  seg.add_element(0x0018'1000, VR::LO, "0").add_element(0x0018'1020, VR::LO, get_version());
  seg.add_element(0x0070'0080, VR::CS, "SEGMENTATION")
      .add_element(0x0070'0081, VR::LO, "")
      .add_element(0x0070'0084, VR::PN, "");  // content identification
  seg.add_element(0x0028'2110, VR::CS,
                  source.get_text(0x0028'2110) == "01" ? "01" : "00");  // LossyImageCompression
  seg.add_element(0x0062'0001, VR::CS, "BINARY")
      .add_element(kPhotometricInterpretation, VR::CS, "MONOCHROME2");
  seg.add_element(kSamplesPerPixel, 1).add_element(kRows, shape[1]).add_element(kColumns, shape[2]);
  seg.add_element(kBitsAllocated, 1)
      .add_element(kBitsStored, 1)
      .add_element(kHighBit, Index{0})
      .add_element(kPixelRepresentation, Index{0});
}

void add_segment_sequence(DataSet& seg, std::span<const DicomSegment> segments) {
  const DataSet tissue_code =
      make_code_item("85756007", "SCT", "Tissue");  // a model has label names but no codes
  std::vector<DataSet> items;
  for (const DicomSegment& segment : segments) {
    DataSet& item = items.emplace_back();
    item.add_element(0x0062'0004, std::ssize(items))
        .add_nested_item(0x0062'0003, tissue_code)
        .add_nested_item(0x0062'000F, tissue_code);
    item.add_element(0x0062'0005, VR::LO,
                     make_segment_label(segment.name, seg.get_text(kSpecificCharacterSet) == "ISO_IR 192"));
    item.add_element(0x0062'0008, VR::CS, "AUTOMATIC").add_element(0x0062'0009, VR::LO, "nnU-Net");
  }
  seg.add_element(0x0062'0002, items);
}

// Frames are indexed by segment, then by position.
void add_geometry_attributes(DataSet& seg, const DicomSeries& series) {
  const std::string uid = generate_uid();
  const auto make_dimension_index = [&](DataSet::Tag group, DataSet::Tag tag) {
    const auto encode_tag = [](DataSet::Tag target_tag) {
      return std::string(as_byte_view(std::array{std::rotl(target_tag, 16)}));
    };
    return DataSet()
        .add_element(kDimensionOrganizationUid, VR::UI, uid)
        .add_element(0x0020'9165, VR::AT, encode_tag(tag))
        .add_element(0x0020'9167, VR::AT, encode_tag(group));
  };
  seg.add_nested_item(0x0020'9221, DataSet().add_element(kDimensionOrganizationUid, VR::UI, uid));
  seg.add_element(0x0020'9222,
                  {make_dimension_index(kSegmentIdentificationSequence, kReferencedSegmentNumber),
                   make_dimension_index(kPlanePositionSequence, kImagePosition)});

  const auto& [z, y, x] = series.grid.directions;
  const std::span spacing(series.grid.spacing);
  DataSet pixel_measures;
  pixel_measures.add_element(kPixelSpacing, VR::DS, format_decimal_strings(spacing.last(2)))
      .add_element(kSliceThickness, VR::DS, format_decimal_strings(spacing.first(1)));
  pixel_measures.add_element(kSpacingBetweenSlices, VR::DS, format_decimal_strings(spacing.first(1)));
  seg.add_nested_item(
      kSharedFunctionalGroups,
      DataSet()
          .add_nested_item(kPixelMeasuresSequence, pixel_measures)
          .add_nested_item(kPlaneOrientationSequence, DataSet().add_element(kImageOrientation, VR::DS,
                                                                            format_decimal_strings(x) + "\\" +
                                                                                format_decimal_strings(y))));

  std::vector<DataSet> instances;
  for (const DicomSlice& slice : series.slices) {
    if (slice.frame_index == 0) instances.push_back(make_instance_reference(slice));
  }
  seg.add_nested_item(0x0008'1115, DataSet()
                                       .add_element(kSeriesInstanceUid, VR::UI, series.slices[0].series_uid)
                                       .add_element(0x0008'114A, instances));
}

DataSet make_frame_groups(const DicomSlice& slice, Index segment_index, Index z) {
  DataSet source = make_instance_reference(slice);
  if (slice.frame_count > 1) source.add_element(0x0008'1160, VR::IS, std::to_string(slice.frame_index + 1));
  source.add_element(0x0028'135A, VR::CS, "YES");  // SpatialLocationsPreserved
  source.add_nested_item(0x0040'A170,
                         make_code_item("121322", "DCM", "Source image for image processing operation"));
  const std::array indices{static_cast<std::uint32_t>(segment_index + 1), static_cast<std::uint32_t>(z + 1)};
  DataSet frame;
  frame.add_nested_item(0x0008'9124,
                        DataSet()
                            .add_nested_item(0x0008'2112, source)
                            .add_nested_item(0x0008'9215, make_code_item("113076", "DCM", "Segmentation")));
  frame.add_nested_item(0x0020'9111, DataSet().add_element(0x0020'9157, VR::UL, as_byte_view(indices)));
  frame.add_nested_item(
      kPlanePositionSequence,
      DataSet().add_element(kImagePosition, VR::DS, format_decimal_strings(slice.grid.origin)));
  return frame.add_nested_item(kSegmentIdentificationSequence,
                               DataSet().add_element(kReferencedSegmentNumber, segment_index + 1));
}

// The voxel index range [begin, end) of slice `z` that contains all voxels of a segment.
struct SegmentFrame {
  Index z, begin, end;
};

// The frames of each segment, in order of z.
std::vector<std::vector<SegmentFrame>> find_frames(const Mask& mask, std::span<const DicomSegment> segments) {
  std::multimap<int, Index> segments_by_label;
  for (Index segment_index = 0; segment_index < std::ssize(segments); ++segment_index) {
    for (const int label : segments[segment_index].labels) segments_by_label.emplace(label, segment_index);
  }
  std::vector<std::vector<SegmentFrame>> frames(segments.size());
  const Index slice_voxel_count = mask.shape[1] * mask.shape[2];
  for (Index z = 0; z < mask.shape[0]; ++z) {
    for_each_run(std::span(mask.get_row(0, z, 0), slice_voxel_count), [&](Label label, Index begin,
                                                                          Index end) {
      for (auto [entry, entries_end] = segments_by_label.equal_range(label); entry != entries_end; ++entry) {
        std::vector<SegmentFrame>& segment_frames = frames[entry->second];
        if (segment_frames.empty() || segment_frames.back().z != z) segment_frames.push_back({z, begin, end});
        segment_frames.back().end = end;
      }
    });
  }
  if (std::ranges::all_of(frames, &std::vector<SegmentFrame>::empty))
    frames.at(0).push_back({});  // a SEG must have at least one frame
  return frames;
}

constexpr std::uint32_t kUndefinedLength = 0xFFFF'FFFF;
constexpr Index kWriteBufferBytes = 1 << 20;

// In explicit VR little endian. `vr` is empty for items and delimiters; otherwise it has a 32-bit length.
std::string encode_element_header(DataSet::Tag tag, std::string_view vr, std::uint32_t length) {
  std::string header(as_byte_view(std::array{std::rotl(tag, 16)}));
  if (!vr.empty()) header.append(vr).append(2, '\0');
  return header.append(as_byte_view(std::array{length}));
}

// GDCM needs kilobytes of memory for each frame's item, so they are encoded one at a time.
void write_frame_groups(AtomicFile& output, const DicomSeries& series,
                        const std::vector<std::vector<SegmentFrame>>& frames) {
  std::string buffer = encode_element_header(kPerFrameFunctionalGroups, "SQ", kUndefinedLength);
  for (Index segment_index = 0; segment_index < std::ssize(frames); ++segment_index) {
    for (const SegmentFrame& frame : frames[segment_index]) {
      std::ostringstream item;
      make_frame_groups(series.slices[frame.z], segment_index, frame.z)
          .data_set.Write<gdcm::ExplicitDataElement, gdcm::SwapperNoOp>(item);
      buffer += encode_element_header(kItem, "", static_cast<std::uint32_t>(item.view().size()));
      buffer += item.view();
      if (std::ssize(buffer) >= kWriteBufferBytes) output.append(std::exchange(buffer, {}));
    }
  }
  output.append(buffer + encode_element_header(kSequenceDelimiter, "", 0));
}

// One bit per pixel. Frames follow each other without padding, so a byte can belong to two of them.
void write_pixels(AtomicFile& output, const Mask& mask, std::span<const DicomSegment> segments,
                  const std::vector<std::vector<SegmentFrame>>& frames, Index byte_count) {
  output.append(encode_element_header(kPixelData, "OB", static_cast<std::uint32_t>(byte_count)));
  const Index slice_voxel_count = mask.shape[1] * mask.shape[2];
  std::string buffer;
  Index bit_count = 0;  // in `buffer`
  for (std::size_t segment_index = 0; segment_index < frames.size(); ++segment_index) {
    for (const SegmentFrame& frame : frames[segment_index]) {
      const Index first_bit = std::exchange(bit_count, bit_count + slice_voxel_count) + frame.begin;
      buffer.resize(ceil_div(bit_count, 8));
      const std::span labels(mask.get_row(0, frame.z, 0) + frame.begin, frame.end - frame.begin);
      for_each_run(labels, [&](Label label, Index begin, Index end) {
        if (!std::ranges::contains(segments[segment_index].labels, label)) return;
        for (Index bit = first_bit + begin; bit < first_bit + end; ++bit)
          buffer[bit / 8] = static_cast<char>(buffer[bit / 8] | 1 << bit % 8);
      });
      if (std::ssize(buffer) < kWriteBufferBytes) continue;
      output.append(std::string_view(buffer).substr(0, bit_count / 8));
      buffer.erase(0, bit_count / 8);
      byte_count -= bit_count / 8;
      bit_count %= 8;
    }
  }
  buffer.resize(byte_count);
  output.append(buffer);
}

DataSet read_source_header(const DicomSeries& series) {
  DataSet source = read_dicom_header(series.slices[0].file);
  require(series.grid.has_position,
          "a DICOM SEG needs the input's ImagePositionPatient (0020,0032) and ImageOrientationPatient "
          "(0020,0037)");
  require(!source.get_text(kFrameOfReferenceUid).empty(),
          "a DICOM SEG needs the input's FrameOfReferenceUID (0020,0052)");
  require(!source.get_text(kStudyInstanceUid).empty(),
          "a DICOM SEG needs the input's StudyInstanceUID (0020,000D)");
  return source;
}

}  // namespace

void check_seg_source(std::span<const fs::path> files) { read_source_header(stack_slices(files)); }

void write_seg(AtomicFile& output, std::span<const fs::path> files, const Mask& mask,
               std::span<const DicomSegment> segments) {
  const DicomSeries series = stack_slices(files);
  require(series.grid.shape == mask.shape,
          "the DICOM series changed after it was read: its shape is {}, and the mask's is {}",
          series.grid.shape, mask.shape);
  const DataSet source = read_source_header(series);
  const std::vector<std::vector<SegmentFrame>> frames = find_frames(mask, segments);
  Index frame_count = 0;
  for (const std::vector<SegmentFrame>& segment_frames : frames) frame_count += std::ssize(segment_frames);
  const Index byte_count = round_up(ceil_div(frame_count * mask.shape[1] * mask.shape[2], 8), 2);
  require(byte_count < kUndefinedLength,
          "the {} frames of the DICOM SEG need {} bytes, and PixelData holds under 4 GiB", frame_count,
          byte_count);

  DataSet seg = copy_study_attributes(source);
  add_object_attributes(seg, source, mask.shape);
  add_segment_sequence(seg, segments);
  add_geometry_attributes(seg, series);
  seg.add_element(kNumberOfFrames, VR::IS, std::to_string(frame_count));
  // The two remaining elements have the highest tags, so they follow all others.
  output.append(seg.encode_file());
  write_frame_groups(output, series, frames);
  write_pixels(output, mask, segments, frames, byte_count);
}

}  // namespace nnunet
