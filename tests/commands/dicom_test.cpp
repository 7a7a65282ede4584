// Tests reading a DICOM series, and predicting from one with DICOM SEG output.
#include "image/dicom.h"

#include <gdcmImageChangeTransferSyntax.h>
#include <gdcmImageReader.h>
#include <gdcmPixmapWriter.h>
#include "commands/trained_model_fixture.h"
#include "dataset/cases.h"
#include "image/plugins/dicom_elements.h"

#include <fmt/ranges.h>
#include <gdcmReader.h>

namespace nnunet {
namespace {

using namespace tags;
using gdcm::VR;
using testing::HasSubstr;
using SliceModifier = std::function<void(DicomDataSet&, Index z)>;

constexpr const char* kTestPatientName = "Phantom^Private";

class Dicom : public TrainedModelFixture {
 protected:
  Dicom() {
    for (float& value : scan.image.values) value = std::round(value);
    scan.geometry.stored_grid.origin = {-20.5, 31, 100};
    scan.geometry.stored_grid.directions = {{{0, 0.6, 0.8}, {0, 0.8, -0.6}, {1, 0, 0}}};
  }

  // Each slice has a different RescaleIntercept. Neither the file names nor an InstanceNumber give the
  // slice order.
  DicomDataSet make_slice(Index z) const {
    const Grid& grid = scan.geometry.stored_grid;
    const auto intercept = static_cast<float>(-1000 - z);
    std::vector<std::int16_t> stored_values;
    for (const float value : std::span(scan.image.get_row(0, z, 0), grid.shape[1] * grid.shape[2]))
      stored_values.push_back(static_cast<std::int16_t>(2 * (value - intercept)));
    DicomDataSet elements;
    elements.add_element(kSopClassUid, VR::UI, "1.2.840.10008.5.1.4.1.1.2")
        .add_element(kSopInstanceUid, VR::UI, fmt::format("2.25.1{}", z));
    elements.add_element(kModality, VR::CS, "CT")
        .add_element(0x0010'0010, VR::PN, kTestPatientName)
        .add_element(0x0020'000D, VR::UI, "2.25.2");
    elements.add_element(kSeriesInstanceUid, VR::UI, "2.25.3")
        .add_element(kSeriesNumber, VR::IS, "3")
        .add_element(kFrameOfReferenceUid, VR::UI, "2.25.4");
    elements.add_element(kImagePosition, VR::DS, format_position(static_cast<double>(z), 0))
        .add_element(kImageOrientation, VR::DS, R"(1\0\0\0\0.8\-0.6)");
    elements.add_element(kPixelSpacing, VR::DS, fmt::format("{}\\{}", grid.spacing[1], grid.spacing[2]))
        .add_element(kSliceThickness, VR::DS, "5");
    elements.add_element(kRescaleSlope, VR::DS, "+0.5")
        .add_element(kRescaleIntercept, VR::DS, fmt::format("{}", intercept));
    elements.add_element(kSamplesPerPixel, 1)
        .add_element(kPhotometricInterpretation, VR::CS, "MONOCHROME2")
        .add_element(kRows, grid.shape[1])
        .add_element(kColumns, grid.shape[2]);
    elements.add_element(kBitsAllocated, 16)
        .add_element(kBitsStored, 16)
        .add_element(kHighBit, 15)
        .add_element(kPixelRepresentation, 1);
    return elements.add_element(kPixelData, VR::OW, as_byte_view(stored_values));
  }

  std::string format_position(double z, double y) const {
    return fmt::format("{:.3f}",
                       fmt::join(scan.geometry.stored_grid.compute_physical_point({z, y, 0}), "\\"));
  }

  fs::path get_slice_path(Index z) const { return series_directory / fmt::format("IM{}", z * 7 % 24); }

  void write_series(const SliceModifier& modify_slice = [](DicomDataSet&, Index) {}) const {
    for (Index z = 0; z < scan.image.shape[0]; ++z) {
      DicomDataSet elements = make_slice(z);
      modify_slice(elements, z);
      write_file(get_slice_path(z), elements.encode_file());
    }
  }

  Scan read_series() const { return read_scan({}, {}, std::array{series_directory}, 1); }

  Scan scan =
      make_phantom({.shape = {24, 31, 29}, .spacing = {1.5, 1, 1.125}, .relative_variation = 0}, 9).scan;
  fs::path series_directory = directory / "in/scan.1";
};

TEST_F(Dicom, SlicesAreOrderedByPositionAndRescaled) {
  write_series();
  write_file(series_directory / "notes.txt", "not an image");
  write_file(series_directory / "scout.dcm",
             make_slice(0).add_element(kImageType, VR::CS, R"(ORIGINAL\PRIMARY\LOCALIZER)").encode_file());
  const Scan actual = read_series();
  EXPECT_EQ(actual.image, scan.image);
  EXPECT_LT(compute_grid_distance(actual.geometry.stored_grid, scan.geometry.stored_grid).max_millimeters,
            1e-3);
  EXPECT_EQ(get_case_names(find_cases(directory / "in", 1)), std::vector<std::string>{"scan.1"});
}

TEST_F(Dicom, ReadsMultiFrameFile) {
  std::vector<DicomDataSet> frames;
  std::string pixels;
  for (Index z = scan.image.shape[0] - 1; z >= 0; --z) {
    const DicomDataSet elements = make_slice(z);
    frames.push_back(DicomDataSet()
                         .add_nested_item(kPlanePositionSequence,
                                          DicomDataSet().add_element(kImagePosition, VR::DS,
                                                                     elements.get_text(kImagePosition)))
                         .add_nested_item(kPixelValueTransformationSequence,
                                          DicomDataSet()
                                              .add_element(kRescaleSlope, VR::DS, "0.5")
                                              .add_element(kRescaleIntercept, VR::DS,
                                                           elements.get_text(kRescaleIntercept))));
    const gdcm::ByteValue& value = *elements.data_set.GetDataElement(gdcm::Tag(kPixelData)).GetByteValue();
    pixels.append(value.GetPointer(), value.GetLength());
  }
  DicomDataSet multi_frame = make_slice(0).add_element(kSopClassUid, VR::UI, "1.2.840.10008.5.1.4.1.1.2.1");
  write_file(series_directory / "all.dcm", multi_frame.add_element(kNumberOfFrames, VR::IS, "24")
                                               .add_element(kPerFrameFunctionalGroups, frames)
                                               .add_element(kPixelData, VR::OW, pixels)
                                               .encode_file());
  EXPECT_EQ(read_series().image, scan.image);
}

TEST_F(Dicom, RejectsSlicesWithoutRegularGrid) {
  write_series();
  fs::remove(get_slice_path(11));
  EXPECT_ERROR(read_series(),
               "a slice is missing, or the slices are unevenly spaced: IM22 and IM12 are 3 mm apart");
  write_series([&](DicomDataSet& elements, Index z) {
    elements.add_element(kImagePosition, VR::DS,
                         format_position(static_cast<double>(z), 0.15 * static_cast<double>(z)));
  });
  EXPECT_ERROR(read_series(), "sheared by 5.71 degrees");
  write_series([](DicomDataSet& elements, Index z) {
    if (z > 19)
      elements.add_element(kSeriesInstanceUid, VR::UI, "2.25.5").add_element(kSeriesNumber, VR::IS, "5");
  });
  EXPECT_ERROR(read_series(), "2 DICOM series (number 3 with 20 slices, number 5 with 4 slices)");
  write_series([](DicomDataSet& elements, Index z) {
    if (z == 3) elements.add_element(kImageOrientation, VR::DS, R"(1\0\0\0\1\0)");
  });
  EXPECT_ERROR(read_series(), "differ in size, pixel spacing or orientation");
  write_series();
  write_file(series_directory / "echo",
             make_slice(3).add_element(kImagePosition, VR::DS, format_position(2, 0)).encode_file());
  EXPECT_ERROR(read_series(), "lie at the same position");
}

TEST_F(Dicom, RejectsLastSliceTruncatedAtAnyOffset) {
  write_series();
  const Bytes file_bytes = read_file(get_slice_path(23));
  for (std::size_t size = 132; size < file_bytes.size(); size += size < 800 ? 1 : 97) {
    write_file(get_slice_path(23), as_string_view(file_bytes).substr(0, size));
    EXPECT_ERROR(read_series(), "IM17: ") << size << " of " << file_bytes.size();
  }
}

TEST_F(Dicom, DecodesEveryLosslessTransferSyntax) {
  using Syntax = gdcm::TransferSyntax;
  for (const auto syntax : {Syntax::ImplicitVRLittleEndian, Syntax::JPEGLosslessProcess14_1,
                            Syntax::JPEGLSLossless, Syntax::JPEG2000Lossless, Syntax::RLELossless}) {
    write_series();
    for (Index z = 0; z < scan.image.shape[0]; z += 5) {
      gdcm::ImageReader reader;
      reader.SetFileName(get_slice_path(z).c_str());
      ASSERT_TRUE(reader.Read());
      gdcm::ImageChangeTransferSyntax transcoder;
      transcoder.SetTransferSyntax(syntax);
      transcoder.SetInput(reader.GetImage());
      ASSERT_TRUE(transcoder.Change()) << syntax;
      gdcm::PixmapWriter writer;
      writer.SetFile(reader.GetFile());
      writer.SetPixmap(transcoder.GetOutput());
      writer.SetFileName(get_slice_path(z).c_str());
      ASSERT_TRUE(writer.Write());
    }
    EXPECT_THAT(std::string(as_string_view(read_file(get_slice_path(5)))),
                HasSubstr(Syntax::GetTSString(syntax)));
    EXPECT_EQ(read_series().image, scan.image) << syntax;
  }
}

TEST_F(Dicom, CompressedSampleFilesMatchUncompressed) {
  SKIP_WITHOUT_TEST_DATA();
  const auto read_pixel_values = [](const fs::path& file) {
    return read_scan({}, {}, std::array{file}, 1).image;
  };
  const fs::path sample_directory = get_test_data_directory() / "formats/dicom/single";
  for (const std::string encoding : {"RLE", "bigendian", "implicit", "jp2klossless", "jpeg_ls_lossless"}) {
    const fs::path file = sample_directory / ("MR_small_" + encoding + ".dcm");
    EXPECT_EQ(read_pixel_values(file), read_pixel_values(sample_directory / "MR_small.dcm")) << encoding;
    write_file(directory / "cut.dcm", as_string_view(read_file(file)).substr(0, fs::file_size(file) - 1000));
    EXPECT_ERROR(read_pixel_values(directory / "cut.dcm"), "cut.dcm") << encoding;
  }
}

TEST_F(Dicom, PredictionMatchesNiftiAndSegReferencesSourceSeries) {
  train_model();
  write_series();
  write_image(directory / "scan.nii.gz", scan.image, scan.geometry);
  ASSERT_COMMAND_SUCCEEDS("nnunet_predict -m model -i scan.nii.gz -o expected.nii.gz");
  ASSERT_COMMAND_SUCCEEDS("nnunet_predict -m model -i in -o out --dicom_seg --volumes --verbose");
  EXPECT_THAT(output, testing::Not(HasSubstr("Private")));
  EXPECT_NE(run_command("grep -r Private out --exclude '*.dcm'"), 0);
  const Mask expected = read_mask_file(directory / "expected.nii.gz");
  ASSERT_EQ(std::ranges::max(expected.values), 2);
  EXPECT_EQ(read_mask({}, directory / "out/scan.1.nii.gz", scan.geometry), expected);

  ASSERT_COMMAND_SUCCEEDS("nnunet_predict -m model -i in/scan.1/ -o seg.dcm");
  for (const char* name : {"out/scan.1.dcm", "seg.dcm"}) {
    gdcm::Reader reader;
    reader.SetFileName((directory / name).c_str());
    ASSERT_TRUE(reader.Read());
    const DicomDataSet seg{reader.GetFile().GetDataSet()};
    EXPECT_EQ(seg.get_text(0x0010'0010), kTestPatientName);
    EXPECT_EQ(seg.get_items(0x0008'1115).at(0).get_text(kSeriesInstanceUid), "2.25.3");
    const char* bits = seg.data_set.GetDataElement(gdcm::Tag(kPixelData)).GetByteValue()->GetPointer();
    Mask actual(1, expected.shape, 0);
    Index bit_index = 0;
    for (const DicomDataSet& frame : seg.get_items(kPerFrameFunctionalGroups)) {
      const Index z = std::stoi(
          frame.get_items(0x0008'9124).at(0).get_items(0x0008'2112).at(0).get_text(0x0008'1155).substr(6));
      const auto segment =
          static_cast<Label>(frame.get_items(0x0062'000A).at(0).get_unsigned_short(0x0062'000B));
      for (Label& label : std::span(actual.get_row(0, z, 0), actual.shape[1] * actual.shape[2])) {
        if ((bits[bit_index / 8] >> bit_index % 8 & 1) != 0) label = segment;
        ++bit_index;
      }
    }
    EXPECT_EQ(actual, expected) << name;
  }
  EXPECT_COMMAND_FAILS("nnunet_predict -m model -i scan.nii.gz -o other.dcm", "needs a DICOM series");
  fs::rename(get_slice_path(0), series_directory / "first.dcm");
  EXPECT_COMMAND_FAILS("nnunet_predict -m model -i in/scan.1 -o in/scan.1/first.dcm", "is an input");
}

}  // namespace
}  // namespace nnunet
