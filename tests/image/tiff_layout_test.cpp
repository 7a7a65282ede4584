// Tests TIFF sample widths, hyperstacks, pyramids and spacing.
#include <tiffio.h>

#include "helpers/helpers.h"

namespace nnunet {
namespace {

using namespace std::string_literals;
using testing::ElementsAre;

class TiffLayout : public testing::Test {
 protected:
  struct Page {
    std::string bytes;
    int height = 1, width = 1, bits_per_sample = 8, sample_format = SAMPLEFORMAT_UINT, sample_count = 1;
    std::string description;
    double dots_per_inch = 0;
  };

  void write_pages(std::vector<Page> pages) const {
    const std::unique_ptr<TIFF, decltype(&TIFFClose)> tiff(TIFFOpen(file.c_str(), "w"), TIFFClose);
    for (Page& page : pages) {
      TIFFSetField(tiff.get(), TIFFTAG_IMAGELENGTH, page.height);
      TIFFSetField(tiff.get(), TIFFTAG_IMAGEWIDTH, page.width);
      TIFFSetField(tiff.get(), TIFFTAG_BITSPERSAMPLE, page.bits_per_sample);
      TIFFSetField(tiff.get(), TIFFTAG_SAMPLEFORMAT, page.sample_format);
      TIFFSetField(tiff.get(), TIFFTAG_SAMPLESPERPIXEL, page.sample_count);
      TIFFSetField(tiff.get(), TIFFTAG_PLANARCONFIG, PLANARCONFIG_CONTIG);
      TIFFSetField(tiff.get(), TIFFTAG_PHOTOMETRIC, PHOTOMETRIC_MINISBLACK);
      TIFFSetField(tiff.get(), TIFFTAG_IMAGEDESCRIPTION, page.description.c_str());
      TIFFSetField(tiff.get(), TIFFTAG_XRESOLUTION, page.dots_per_inch);
      TIFFSetField(tiff.get(), TIFFTAG_YRESOLUTION, page.dots_per_inch);
      TIFFWriteEncodedStrip(tiff.get(), 0, page.bytes.data(), std::ssize(page.bytes));
      TIFFWriteDirectory(tiff.get());
    }
  }

  // Six pages of one pixel, with the values 1 to 6.
  void write_stack(const std::string& description) const {
    std::vector<Page> pages;
    for (char value = 1; value <= 6; ++value) pages.push_back({.bytes = {value}, .description = description});
    write_pages(pages);
  }

  Scan read_tiff(Index channel_count = 0) const { return read_scan({}, {}, std::array{file}, channel_count); }

  TemporaryDirectory directory;
  fs::path file = directory / "a.tif";
};

TEST_F(TiffLayout, ReadsHalfPrecisionAndPackedSamples) {
  write_pages({{.bytes = "\x00\x3C\x00\xC1"s,
                .width = 2,
                .bits_per_sample = 16,
                .sample_format = SAMPLEFORMAT_IEEEFP}});
  EXPECT_THAT(read_tiff().image.values, ElementsAre(1, -2.5));
  write_pages({{.bytes = "\x12\x3F\xFE\x00\x10"s, .width = 3, .bits_per_sample = 12}});
  EXPECT_THAT(read_tiff().image.values, ElementsAre(0x123, 0xFFE, 1));
  write_pages({{.bytes = "\x12\x3F\xFE\x00\x10"s,
                .width = 3,
                .bits_per_sample = 12,
                .sample_format = SAMPLEFORMAT_INT}});
  EXPECT_THAT(read_tiff().image.values, ElementsAre(0x123, -2, 1));
  write_pages(
      {{.bytes = "\xE0\x20", .height = 2, .bits_per_sample = 3}});  // each row starts at a byte boundary
  EXPECT_THAT(read_tiff().image.values, ElementsAre(7, 1));
}

TEST_F(TiffLayout, MapsHyperstackPagesToChannels) {
  for (const char* description :
       {"ImageJ=1.54\nimages=6\nchannels=2\nslices=3\n", R"({"shape": [3, 2, 1, 1], "axes": "ZCYX"})",
        R"(<OME><Pixels DimensionOrder="XYCZT" SizeC="2" SizeZ="3" SizeT="1"/></OME>)"}) {
    write_stack(description);
    EXPECT_THAT(read_tiff(2).image.values, ElementsAre(1, 3, 5, 2, 4, 6)) << description;
    EXPECT_ERROR(read_tiff(1), "gives 2 channels");
  }
  write_stack(R"(<OME><Pixels DimensionOrder="XYZCT" SizeC="2" SizeZ="3" SizeT="1"/></OME>)");
  EXPECT_EQ(read_tiff().image, Image(2, {3, 1, 1}, Buffer<float>{1, 2, 3, 4, 5, 6}));
}

TEST_F(TiffLayout, RejectsUnsupportedAxes) {
  write_stack("ImageJ=1.54\nimages=6\nslices=3\nframes=2\n");
  EXPECT_ERROR(read_tiff(), "2 time points x 3 slices");
  write_stack(R"({"shape": [2, 3, 1, 1]})");
  EXPECT_ERROR(read_tiff(), "2 planes x 3 planes");
  write_stack(R"({"shape": [3, 1, 1]})");
  EXPECT_ERROR(read_tiff(), "declares 3 planes, but the file has 6 pages");
  write_stack(
      R"(<OME><Pixels DimensionOrder="XYZCT" SizeZ="3"/><Pixels DimensionOrder="XYZCT" SizeZ="3"/></OME>)");
  EXPECT_ERROR(read_tiff(), "lists 2 images");
  write_stack(
      R"(<OME><Pixels DimensionOrder="XYZCT" SizeZ="6"><TiffData IFD="0" FirstZ="5"/></Pixels></OME>)");
  EXPECT_ERROR(read_tiff(), "stores plane 5 in page 0");
}

TEST_F(TiffLayout, DoesNotDropSecondChannelAsAlpha) {
  write_pages({{.bytes = "\1\2", .sample_count = 2}});
  EXPECT_ERROR(read_tiff(1), "gives 2 channels");
}

TEST_F(TiffLayout, ReadsFirstPyramidLevel) {
  const Page base_page{.bytes = std::string(24, 9), .height = 4, .width = 6},
      pyramid_page{.bytes = std::string(6, 1), .height = 2, .width = 3};
  write_pages({base_page, pyramid_page});
  EXPECT_EQ(read_tiff().image, Image(1, {1, 4, 6}, 9));
  write_pages({base_page, pyramid_page, base_page});
  EXPECT_ERROR(read_tiff(), "page 2 differs");
  write_pages({base_page, base_page, pyramid_page});
  EXPECT_ERROR(read_tiff(), "page 3 differs");
}

TEST_F(TiffLayout, PrefersSidecarSpacingAndIgnoresScreenResolution) {
  write_pages({2, {.bytes = "\1", .dots_per_inch = 72}});
  EXPECT_EQ(read_tiff().geometry.get_spacing(), (Spacing{1, 1, 1}));
  write_pages({2, {.bytes = "\1", .dots_per_inch = 254}});
  EXPECT_DOUBLE_EQ(read_tiff().geometry.get_spacing()[2], 0.1);
  write_file(directory / "a.json", R"({"spacing": [3, 2, 0.5]})");
  for (const char* name : {"SimpleITKIO", "NibabelIO", "Tiff3DIO"})
    EXPECT_EQ(read_image_geometry(ImageReader::from_name(name), file).get_spacing(), (Spacing{3, 2, 0.5}))
        << name;
}

TEST(SelectReader, DependsOnTiffDimensionCount) {
  EXPECT_EQ(select_reader(".tif", 3).name, "Tiff3DIO");
  EXPECT_EQ(select_reader(".tif", 2).name, "NaturalImage2DIO");
  EXPECT_EQ(select_reader(".nii.gz", 3).name, "SimpleITKIO");
}

}  // namespace
}  // namespace nnunet
