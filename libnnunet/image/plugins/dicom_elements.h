// A wrapper for gdcm::DataSet with the value representations (VRs) that this project reads and writes.
#pragma once

#include <gdcmDataSet.h>
#include <gdcmSequenceOfItems.h>
#include <gdcmWriter.h>

#include <sstream>

#include "base/error.h"
#include "platform/files.h"

namespace nnunet {

class DicomDataSet {
 public:
  using Tag = std::uint32_t;  // group and element, as 0x0020'0032
  using ValueRepresentation = gdcm::VR::VRType;

  gdcm::DataSet data_set;

  // The value without trailing padding, or "" if `tag` is missing.
  std::string get_text(Tag tag) const {
    const std::string_view value = get_bytes(tag);
    return std::string(value.substr(0, value.find_last_not_of(std::string_view(" \0", 2)) + 1));
  }

  bool has_element(Tag tag) const { return data_set.FindDataElement(gdcm::Tag(tag)); }

  // The value at `index` of a US element, or 0 if it is missing.
  Index get_unsigned_short(Tag tag, Index index = 0) const {
    const std::string_view value = get_bytes(tag);
    if (std::ssize(value) < 2 * index + 2) return 0;
    return static_cast<unsigned char>(value[2 * index]) +
           256 * static_cast<unsigned char>(value[2 * index + 1]);
  }

  std::vector<DicomDataSet> get_items(Tag tag) const {
    std::vector<DicomDataSet> result;
    if (!data_set.FindDataElement(gdcm::Tag(tag))) return result;
    const auto sequence = data_set.GetDataElement(gdcm::Tag(tag)).GetValueAsSQ();
    for (std::size_t i = 0; sequence != nullptr && i < sequence->GetNumberOfItems(); ++i)
      result.push_back({sequence->GetItem(i + 1).GetNestedDataSet()});
    return result;
  }

  DicomDataSet& add_element(Tag tag, ValueRepresentation vr, std::string_view value) {
    std::string padded_value(value);
    if (padded_value.size() % 2 != 0) padded_value += vr == gdcm::VR::UI || vr == gdcm::VR::OB ? '\0' : ' ';
    require(padded_value.size() < UINT32_MAX, ErrorCode::limit_exceeded,
            "DICOM element ({:04X},{:04X}) has {} bytes; the limit is 4 GiB", tag >> 16, tag & 0xFFFF,
            padded_value.size());
    gdcm::DataElement element(gdcm::Tag(tag), 0, vr);
    if (!padded_value.empty())
      element.SetByteValue(padded_value.data(), static_cast<std::uint32_t>(padded_value.size()));
    data_set.Replace(element);
    return *this;
  }

  DicomDataSet& add_element(Tag tag, Index value) {
    return add_element(tag, gdcm::VR::US, as_byte_view(std::array{static_cast<std::uint16_t>(value)}));
  }

  DicomDataSet& add_element(Tag tag, const std::vector<DicomDataSet>& items) {
    const gdcm::SmartPointer<gdcm::SequenceOfItems> sequence = new gdcm::SequenceOfItems;
    for (const DicomDataSet& item : items)
      sequence->AddNewUndefinedLengthItem().SetNestedDataSet(item.data_set);
    gdcm::DataElement element(gdcm::Tag(tag), 0, gdcm::VR::SQ);
    element.SetValue(*sequence);
    element.SetVLToUndefined();
    data_set.Replace(element);
    return *this;
  }

  // Adds a sequence (SQ) with `item` as its only item.
  DicomDataSet& add_nested_item(Tag tag, const DicomDataSet& item) {
    return add_element(tag, std::vector(1, item));
  }

  // Returns the bytes of a complete DICOM file in explicit VR little endian.
  std::string encode_file() const {
    std::ostringstream stream;
    gdcm::Writer writer;
    writer.GetFile().SetDataSet(data_set);
    writer.GetFile().GetHeader().SetDataSetTransferSyntax(gdcm::TransferSyntax::ExplicitVRLittleEndian);
    writer.SetStream(stream);
    require(writer.Write(), "GDCM failed to encode the DICOM data set");
    return std::move(stream).str();
  }

 private:
  std::string_view get_bytes(Tag tag) const {
    if (!data_set.FindDataElement(gdcm::Tag(tag))) return {};
    const gdcm::ByteValue* value = data_set.GetDataElement(gdcm::Tag(tag)).GetByteValue();
    if (value == nullptr || value->GetPointer() == nullptr) return {};
    return {value->GetPointer(), value->GetLength()};
  }
};

namespace tags {

inline constexpr DicomDataSet::Tag kImageType = 0x0008'0008, kSopClassUid = 0x0008'0016,
                                   kSpacingBetweenSlices = 0x0018'0088, kSopInstanceUid = 0x0008'0018,
                                   kModality = 0x0008'0060, kSliceThickness = 0x0018'0050,
                                   kSeriesInstanceUid = 0x0020'000E, kSeriesNumber = 0x0020'0011,
                                   kImagePosition = 0x0020'0032, kImageOrientation = 0x0020'0037,
                                   kFrameOfReferenceUid = 0x0020'0052, kPlanePositionSequence = 0x0020'9113,
                                   kPlaneOrientationSequence = 0x0020'9116, kSamplesPerPixel = 0x0028'0002,
                                   kPhotometricInterpretation = 0x0028'0004, kNumberOfFrames = 0x0028'0008,
                                   kRows = 0x0028'0010, kColumns = 0x0028'0011, kPixelSpacing = 0x0028'0030,
                                   kBitsAllocated = 0x0028'0100, kBitsStored = 0x0028'0101,
                                   kHighBit = 0x0028'0102, kPixelRepresentation = 0x0028'0103,
                                   kRescaleIntercept = 0x0028'1052, kRescaleSlope = 0x0028'1053,
                                   kModalityLutSequence = 0x0028'3000, kPixelMeasuresSequence = 0x0028'9110,
                                   kPixelValueTransformationSequence = 0x0028'9145,
                                   kSharedFunctionalGroups = 0x5200'9229,
                                   kPerFrameFunctionalGroups = 0x5200'9230, kPixelData = 0x7FE0'0010,
                                   kItem = 0xFFFE'E000, kItemDelimiter = 0xFFFE'E00D,
                                   kSequenceDelimiter = 0xFFFE'E0DD;

}  // namespace tags
}  // namespace nnunet
