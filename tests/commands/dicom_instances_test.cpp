// Tests DICOM pixel formats, modalities and directory contents, on small synthetic instances.
#include <gdcmImageChangeTransferSyntax.h>
#include <gdcmImageReader.h>
#include <gdcmPixmapWriter.h>

#include "dataset/cases.h"
#include "helpers/helpers.h"
#include "image/dicom.h"
#include "image/plugins/dicom_elements.h"

namespace nnunet {
namespace {

using namespace tags;
using gdcm::VR;
using testing::DoubleNear;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr const char* kAxialOrientation = R"(1\0\0\0\1\0)";

// Returns a square CT instance without ImagePositionPatient, whose pixels all equal `value`.
DicomDataSet make_instance(std::uint16_t value, Index edge_length = 1) {
  DicomDataSet instance;
  instance.add_element(kSopClassUid, VR::UI, "1.2.840.10008.5.1.4.1.1.2")
      .add_element(kSopInstanceUid, VR::UI, fmt::format("2.25.1{}", value));
  instance.add_element(kModality, VR::CS, "CT")
      .add_element(kSeriesInstanceUid, VR::UI, "2.25.3")
      .add_element(0x0020'000D, VR::UI, "2.25.2");
  instance.add_element(kSamplesPerPixel, 1)
      .add_element(kPhotometricInterpretation, VR::CS, "MONOCHROME2")
      .add_element(kRows, edge_length)
      .add_element(kColumns, edge_length);
  instance.add_element(kBitsAllocated, 16)
      .add_element(kBitsStored, 16)
      .add_element(kHighBit, 15)
      .add_element(kPixelRepresentation, Index{0});
  return instance.add_element(kPixelData, VR::OW,
                              as_byte_view(std::vector(edge_length * edge_length, value)));
}

DicomDataSet make_slice(std::uint16_t z, Index edge_length = 1) {
  return make_instance(z, edge_length)
      .add_element(kImagePosition, VR::DS, fmt::format(R"(0\0\{})", z))
      .add_element(kImageOrientation, VR::DS, kAxialOrientation)
      .add_element(kPixelSpacing, VR::DS, R"(1\1)")
      .add_element(kFrameOfReferenceUid, VR::UI, "2.25.4");
}

class DicomInstances : public testing::Test {
 protected:
  void write_instance(const std::string& name, const DicomDataSet& instance) const {
    write_file(series_directory / name, instance.encode_file());
  }

  Scan read_series(const ImageReader& reader = {}) const {
    return read_scan(context, reader, std::array{series_directory}, 1);
  }

  TemporaryDirectory directory;
  fs::path series_directory = directory / "series";
  LoggingContext context;
};

TEST_F(DicomInstances, SignExtendsFromBitsStoredWithEveryCodec) {
  using Syntax = gdcm::TransferSyntax;
  constexpr Index kEdgeLength = 32;
  Buffer<float> expected(kEdgeLength * kEdgeLength, -1);
  std::ranges::copy(std::array{-2048.0F, 2047.0F, 0.0F}, expected.begin());
  std::vector<std::uint16_t> masked_values;
  for (const float value : expected) masked_values.push_back(static_cast<int>(value) & 0xFFF);
  for (const auto syntax :
       {Syntax::ImplicitVRLittleEndian, Syntax::ExplicitVRBigEndian, Syntax::JPEGLosslessProcess14_1,
        Syntax::JPEGLSLossless, Syntax::JPEG2000Lossless, Syntax::RLELossless}) {
    write_instance("a.dcm", make_slice(0, kEdgeLength)
                                .add_element(kBitsStored, 12)
                                .add_element(kHighBit, 11)
                                .add_element(kPixelData, VR::OW, as_byte_view(masked_values)));
    gdcm::ImageReader reader;
    reader.SetFileName((series_directory / "a.dcm").c_str());
    ASSERT_TRUE(reader.Read());
    gdcm::ImageChangeTransferSyntax transcoder;
    transcoder.SetTransferSyntax(syntax);
    transcoder.SetInput(reader.GetImage());
    ASSERT_TRUE(transcoder.Change()) << syntax;
    gdcm::PixmapWriter writer;
    writer.SetFile(reader.GetFile());
    writer.SetPixmap(transcoder.GetOutput());
    writer.GetPixmap().GetPixelFormat().SetPixelRepresentation(1);
    writer.SetFileName((series_directory / "a.dcm").c_str());
    ASSERT_TRUE(writer.Write());
    EXPECT_EQ(read_series().image.values, expected) << syntax;
  }
}

TEST_F(DicomInstances, MasksUnusedBitsAndRejectsShiftedHighBit) {
  write_instance("a.dcm", make_instance(0xF123).add_element(kBitsStored, 12).add_element(kHighBit, 11));
  EXPECT_THAT(read_series().image.values, ElementsAre(0x123));
  write_instance("a.dcm", make_instance(0xF123).add_element(kBitsStored, 12));
  EXPECT_ERROR(read_series(), "HighBit 15 with BitsStored 12");
}

TEST_F(DicomInstances, SkipsAndLogsDuplicatesAndScreenCaptures) {
  for (const std::uint16_t z : {0, 1, 2}) write_instance(fmt::format("{}.dcm", z), make_slice(z));
  write_instance("copy.dcm", make_slice(1));
  write_instance("capture.dcm", make_instance(7, 2)
                                    .add_element(kSopClassUid, VR::UI, "1.2.840.10008.5.1.4.1.1.7")
                                    .add_element(kPhotometricInterpretation, VR::CS, "RGB"));
  write_instance("protocol.dcm", make_instance(8, 2).add_element(kSeriesInstanceUid, VR::UI, "2.25.9"));
  write_file(series_directory / "empty", "");
  const Scan scan = read_series();
  EXPECT_THAT(scan.image.values, ElementsAre(0, 1, 2));
  for (const char* log_fragment :
       {"copy.dcm (copy", "capture.dcm (screen capture)", "protocol.dcm (image without", "empty (not DICOM)"})
    EXPECT_THAT(context.log_text, HasSubstr(log_fragment));

  fs::rename(series_directory / "0.dcm", series_directory / "last.dcm");
  EXPECT_EQ(hash_image_files(std::array{series_directory}), scan.content_hash);
  write_instance("last.dcm", make_slice(3));
  EXPECT_NE(hash_image_files(std::array{series_directory}), scan.content_hash);
}

TEST_F(DicomInstances, ReadsFilesWithoutPreamble) {
  for (const std::uint16_t z : {0, 1}) {
    const std::string bytes = make_slice(z).encode_file();
    const std::size_t data_set_offset = bytes.find(std::string("\x08\0\x16\0UI", 6));
    write_file(series_directory / fmt::format("IM{}", z), bytes.substr(z == 0 ? 132 : data_set_offset));
  }
  EXPECT_TRUE(find_prediction_inputs(context, series_directory, 1, 3).is_single_scan);
  EXPECT_THAT(read_series().image.values, ElementsAre(0, 1));
}

TEST_F(DicomInstances, TreatsEachRadiographAsCaseWithImagerPixelSpacing) {
  for (const char* name : {"a.dcm", "b"})
    write_instance(name, make_instance(1).add_element(0x0018'1164, VR::DS, R"(0.25\0.5)"));
  const PredictionInputs inputs = find_prediction_inputs(context, series_directory, 1, 2);
  ASSERT_THAT(get_case_names(inputs.cases), ElementsAre("a", "b"));
  EXPECT_EQ(read_image_geometry({}, inputs.cases[1].image_files[0]).stored_grid.spacing,
            (Spacing{1, 0.25, 0.5}));
  write_instance("a.dcm", make_slice(0));
  write_instance("b", make_slice(1));
  EXPECT_TRUE(find_prediction_inputs(context, series_directory, 1, 2).is_single_scan);
}

TEST_F(DicomInstances, ReadsSpectGeometryFromDetectorSequence) {
  DicomDataSet volume = make_instance(0);
  volume.add_element(kModality, VR::CS, "NM")
      .add_element(kImageType, VR::CS, R"(ORIGINAL\PRIMARY\RECON TOMO\EMISSION)");
  volume.add_element(kNumberOfFrames, VR::IS, "3")
      .add_element(kPixelSpacing, VR::DS, R"(4\4)")
      .add_element(kSpacingBetweenSlices, VR::DS, "-2");
  volume.add_nested_item(0x0054'0022, DicomDataSet()
                                          .add_element(kImagePosition, VR::DS, R"(0\0\10)")
                                          .add_element(kImageOrientation, VR::DS, kAxialOrientation));
  write_instance("a.dcm",
                 volume.add_element(kPixelData, VR::OW, as_byte_view(std::array<std::uint16_t, 3>{1, 2, 3})));
  const Scan scan = read_series();
  EXPECT_THAT(scan.image.values, ElementsAre(3, 2, 1));
  EXPECT_EQ(scan.geometry.stored_grid.origin, (Point{0, 0, 6}));
  EXPECT_EQ(scan.geometry.get_spacing(), (Spacing{2, 4, 4}));
}

TEST_F(DicomInstances, RejectsFramesWithDifferentOrientations) {
  const auto make_frame = [](const char* cosines) {
    return DicomDataSet().add_nested_item(kPlaneOrientationSequence,
                                          DicomDataSet().add_element(kImageOrientation, VR::DS, cosines));
  };
  write_instance("a.dcm", make_slice(0, 8)
                              .add_element(kNumberOfFrames, VR::IS, "2")
                              .add_element(kPerFrameFunctionalGroups,
                                           {make_frame(kAxialOrientation), make_frame(R"(1\0\0\0\0\1)")}));
  EXPECT_ERROR(read_series(), "frame 1 of a.dcm and frame 2 of a.dcm differ");
}

TEST_F(DicomInstances, PacksSegBitsAcrossWriteBufferBoundaries) {
  // With an odd pixel count, 1-bit frames are not byte-aligned. The 15 frames exceed the 1 MiB write buffer.
  constexpr Index kEdgeLength = 801, kPixelCount = kEdgeLength * kEdgeLength, kSliceCount = 3,
                  kSegmentCount = 5;
  for (std::uint16_t z = 0; z < kSliceCount; ++z)
    write_instance(fmt::format("{}.dcm", z), make_slice(z, kEdgeLength));
  Mask mask(1, {kSliceCount, kEdgeLength, kEdgeLength});
  for (Index i = 0; i < mask.get_voxel_count(); ++i)
    mask.values[i] = static_cast<Label>(1 + i / 997 % kSegmentCount);
  std::vector<DicomSegment> segments;
  for (int label = 1; label <= kSegmentCount; ++label) segments.push_back({"organ", {label}});
  check_dicom_seg_source(series_directory);
  write_dicom_seg(directory / "seg.dcm", mask, read_image_geometry({}, series_directory), series_directory,
                  segments);

  gdcm::Reader reader;
  reader.SetFileName((directory / "seg.dcm").c_str());
  ASSERT_TRUE(reader.Read());
  const DicomDataSet seg{reader.GetFile().GetDataSet()};
  EXPECT_EQ(seg.get_items(kPerFrameFunctionalGroups).size(), kSliceCount * kSegmentCount);
  const gdcm::ByteValue& pixels = *seg.data_set.GetDataElement(gdcm::Tag(kPixelData)).GetByteValue();
  ASSERT_EQ(pixels.GetLength(), round_up(kSegmentCount * kSliceCount * kPixelCount, 16) / 8);
  const char* bits = pixels.GetPointer();
  Index error_count = 0, bit_index = 0;
  for (const DicomSegment& segment : segments) {
    for (const Label label : mask.values) {
      error_count +=
          ((bits[bit_index / 8] >> bit_index % 8 & 1) != 0) != (label == segment.labels[0]) ? 1 : 0;
      ++bit_index;
    }
  }
  EXPECT_EQ(error_count, 0);

  write_instance("0.dcm", make_slice(0, kEdgeLength).add_element(kFrameOfReferenceUid, VR::UI, ""));
  EXPECT_ERROR(check_dicom_seg_source(series_directory), "FrameOfReferenceUID");
}

// A patient weight of 80 kg and a dose of 200 MBq give an SUV factor of 0.0004 g/Bq. The series starts one
// half-life after the injection, and its second slice is acquired another half-life later.
class PetInstances : public DicomInstances {
 protected:
  using Attributes = std::map<DicomDataSet::Tag, std::string>;

  SuvConversion read_conversion(Attributes attributes, Attributes tracer_attributes = {},
                                const ImageReader& reader = {}) const {
    tracer_attributes.insert({{0x0018'1072, "233000"}, {0x0018'1074, "2e8"}, {0x0018'1075, "3600"}});
    attributes.insert({{kModality, "PT"},
                       {kUnits, "BQML"},
                       {kDecayCorrection, "START"},
                       {kPatientWeight, "80"},
                       {0x0008'0021, "20260301"},
                       {0x0008'0022, "20260301"},
                       {kSeriesTime, "003000"}});
    DicomDataSet tracer;
    for (const auto& [tag, text] : tracer_attributes) tracer.add_element(tag, VR::LO, text);
    for (const std::uint16_t z : {0, 1}) {
      DicomDataSet slice = make_slice(z)
                               .add_nested_item(0x0054'0016, tracer)
                               .add_element(0x0008'0032, VR::TM, z == 0 ? "003000" : "013000");
      for (const auto& [tag, text] : attributes) slice.add_element(tag, VR::LO, text);
      write_instance(fmt::format("{}.dcm", z), slice);
    }
    return read_series(reader).suv_conversions.at(0);
  }

  static auto match_factors(double first_factor, double second_factor) {
    return testing::Field(&SuvConversion::slice_factors,
                          ElementsAre(DoubleNear(first_factor, 1e-9), DoubleNear(second_factor, 1e-9)));
  }

  static constexpr DicomDataSet::Tag kUnits = 0x0054'1001, kDecayCorrection = 0x0054'1102,
                                     kPatientWeight = 0x0010'1030, kSeriesTime = 0x0008'0031,
                                     kInjectionDateTime = 0x0018'1078;
};

TEST_F(PetInstances, CorrectsDecayAcrossMidnight) {
  EXPECT_THAT(read_conversion({}), match_factors(8e-4, 8e-4));
  EXPECT_THAT(read_conversion({{kDecayCorrection, "ADMIN"}}), match_factors(4e-4, 4e-4));
  EXPECT_THAT(read_conversion({{kDecayCorrection, "NONE"}}), match_factors(8e-4, 16e-4));
  EXPECT_THAT(read_conversion({{kDecayCorrection, "NONE"}}, {}, {.orientation = "LPI"}),
              match_factors(16e-4, 8e-4));
  EXPECT_THAT(read_conversion({{kSeriesTime, "090000"}}), match_factors(8e-4, 8e-4));  // reconstructed later
  EXPECT_THAT(read_conversion({}, {{kInjectionDateTime, "19990101233000"}}),
              match_factors(8e-4, 8e-4));  // anonymised injection date
  EXPECT_THAT(read_conversion({}, {{kInjectionDateTime, "20260226003000"}, {0x0018'1075, "259200"}}),
              match_factors(8e-4, 8e-4));
}

TEST_F(PetInstances, ConvertsOtherUnitsOrReportsMissingAttribute) {
  EXPECT_THAT(read_conversion({{kUnits, "GML"}}), match_factors(1, 1));
  const Attributes lean_body_mass{
      {kUnits, "GML"}, {0x0054'1006, "LBMJAMES128"}, {0x0010'0040, "M"}, {0x0010'1020, "1.6"}};
  EXPECT_THAT(read_conversion(lean_body_mass), match_factors(80.0 / 56, 80.0 / 56));
  EXPECT_THAT(
      read_conversion({{kUnits, "CNTS"}, {0x7053'0010, "Philips PET Private Group"}, {0x7053'1000, "0.25"}}),
      match_factors(0.25, 0.25));
  EXPECT_THAT(read_conversion({{kUnits, "CNTS"}}).error, HasSubstr("counts need the scale factor"));
  EXPECT_THAT(read_conversion({{kPatientWeight, ""}}).error, HasSubstr("PatientWeight"));
  EXPECT_THAT(read_conversion({}, {{0x0018'1075, "259200"}}).error,
              HasSubstr("RadiopharmaceuticalStartDateTime"));
}

}  // namespace
}  // namespace nnunet
