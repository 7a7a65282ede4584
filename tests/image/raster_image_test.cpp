// Tests decoding PNG and TIFF files.
#include <png.h>
#include <tiffio.h>

#include <numeric>

#include "helpers/helpers.h"

namespace nnunet {
namespace {

using testing::ElementsAre;
using testing::ElementsAreArray;

Image read_raster_image(const fs::path& file) {
  return read_scan({}, ImageReader::from_name("NaturalImage2DIO"), std::array{file}, 0).image;
}

void write_png_row(const fs::path& file, int width, int bit_depth, png_byte significant_bit_count,
                   std::vector<png_byte> row, int color_type = PNG_COLOR_TYPE_GRAY) {
  const std::unique_ptr<FILE, int (*)(FILE*)> output(std::fopen(file.c_str(), "wb"), std::fclose);
  png_structp png = png_create_write_struct(PNG_LIBPNG_VER_STRING, nullptr, nullptr, nullptr);
  png_infop info = png_create_info_struct(png);
  png_init_io(png, output.get());
  png_set_IHDR(png, info, width, 1, bit_depth, color_type, PNG_INTERLACE_ADAM7, 0, 0);
  const png_color_8 significant_bits{significant_bit_count, significant_bit_count, significant_bit_count,
                                     significant_bit_count, 0};
  png_set_sBIT(png, info, &significant_bits);
  png_write_info(png, info);
  png_bytep rows = row.data();
  png_write_image(png, &rows);
  png_write_end(png, info);
  png_destroy_write_struct(&png, &info);
}

using TiffHandle = std::unique_ptr<TIFF, decltype(&TIFFClose)>;

void start_page(const TiffHandle& tiff, int height, int width, int bit_depth) {
  TIFFSetField(tiff.get(), TIFFTAG_IMAGELENGTH, height);
  TIFFSetField(tiff.get(), TIFFTAG_IMAGEWIDTH, width);
  TIFFSetField(tiff.get(), TIFFTAG_BITSPERSAMPLE, bit_depth);
  TIFFSetField(tiff.get(), TIFFTAG_PHOTOMETRIC, PHOTOMETRIC_MINISBLACK);
}

TEST(RasterImage, PreservesStoredPngValues) {
  const TemporaryDirectory directory;
  write_png_row(directory / "a.png", 2, 16, 12, {0x12, 0x30, 0xFF, 0xF0});
  EXPECT_THAT(read_raster_image(directory / "a.png").values, ElementsAre(0x1230, 0xFFF0));
  write_png_row(directory / "a.png", 3, 1, 1, {0b1010'0000});
  EXPECT_THAT(read_raster_image(directory / "a.png").values, ElementsAre(1, 0, 1));
}

TEST(RasterImage, ReducesColorPngTo8BitsLikeNnunet) {
  const TemporaryDirectory directory;
  write_png_row(directory / "a.png", 1, 16, 16, {1, 0xFF, 2, 0, 0xFF, 0xFF}, PNG_COLOR_TYPE_RGB);
  EXPECT_THAT(read_raster_image(directory / "a.png").values, ElementsAre(1, 2, 255));
}

TEST(RasterImage, Preserves16BitsInTiledTiff) {
  const TemporaryDirectory directory;
  constexpr Index kHeight = 18, kWidth = 21, kTileSize = 16;
  TiffHandle tiff(TIFFOpen((directory / "a.tif").c_str(), "w"), TIFFClose);
  start_page(tiff, kHeight, kWidth, 16);
  TIFFSetField(tiff.get(), TIFFTAG_TILELENGTH, int{kTileSize});
  TIFFSetField(tiff.get(), TIFFTAG_TILEWIDTH, int{kTileSize});
  for (Index tile_index = 0; tile_index < 4; ++tile_index) {
    std::array<std::uint16_t, kTileSize * kTileSize> tile{};
    for (Index i = 0; i < kTileSize * kTileSize; ++i)
      tile[i] = 1000 + (tile_index / 2 * kTileSize + i / kTileSize) * kWidth + tile_index % 2 * kTileSize +
                i % kTileSize;
    TIFFWriteEncodedTile(tiff.get(), tile_index, tile.data(), sizeof(tile));
  }
  tiff.reset();
  std::vector<float> expected(kHeight * kWidth);
  std::iota(expected.begin(), expected.end(), 1000.0F);
  EXPECT_THAT(read_raster_image(directory / "a.tif").values, ElementsAreArray(expected));

  tiff.reset(TIFFOpen((directory / "a.tif").c_str(), "w"));
  start_page(tiff, 1, 1, 8);
  TIFFSetField(tiff.get(), TIFFTAG_COMPRESSION, COMPRESSION_PACKBITS);
  for (const int size_tag : {TIFFTAG_TILELENGTH, TIFFTAG_TILEWIDTH})
    TIFFSetField(tiff.get(), size_tag, 1 << 14);
  // Valid PackBits data for a 256 MiB tile, which exceeds the decoder's block size limit.
  std::string packbits_data(Index{4} << 20, '\x81');
  TIFFWriteRawTile(tiff.get(), 0, packbits_data.data(), std::ssize(packbits_data));
  tiff.reset();
  EXPECT_ERROR(read_raster_image(directory / "a.tif"), "damaged");
}

TEST(RasterImage, RejectsCorruptDeflateTiff) {
  const TemporaryDirectory directory;
  Random random{1};
  std::vector<std::uint8_t> values(4096);
  for (auto& value : values) value = static_cast<std::uint8_t>(random.uniform_int(50));
  TiffHandle tiff(TIFFOpen((directory / "a.tif").c_str(), "w"), TIFFClose);
  start_page(tiff, 64, 64, 8);
  TIFFSetField(tiff.get(), TIFFTAG_COMPRESSION, COMPRESSION_ADOBE_DEFLATE);
  TIFFWriteEncodedStrip(tiff.get(), 0, values.data(), std::ssize(values));
  tiff.reset();
  EXPECT_THAT(read_raster_image(directory / "a.tif").values, ElementsAreArray(values));
  const Bytes original_bytes = read_file(directory / "a.tif");
  for (std::size_t offset = 1000; offset < 1200; ++offset) {
    Bytes corrupt_bytes = original_bytes;
    corrupt_bytes[offset] ^= 4;
    write_file(directory / "a.tif", as_string_view(corrupt_bytes));
    EXPECT_ERROR(read_raster_image(directory / "a.tif"), "damaged") << offset;
  }
}

TEST(RasterImage, ReadsTiffPagesAsSlicesAndSkipsThumbnails) {
  const TemporaryDirectory directory;
  const auto add_page = [&](int width, int subfile_type, unsigned char packed_pixels) {
    const TiffHandle tiff(TIFFOpen((directory / "a.tif").c_str(), "a"), TIFFClose);
    start_page(tiff, 1, width, 1);
    TIFFSetField(tiff.get(), TIFFTAG_SUBFILETYPE, subfile_type);
    TIFFWriteEncodedStrip(tiff.get(), 0, &packed_pixels, 1);
  };
  add_page(3, 0, 0b1010'0000);
  add_page(1, FILETYPE_REDUCEDIMAGE, 0);
  add_page(3, 0, 0b0110'0000);
  EXPECT_THAT(read_raster_image(directory / "a.tif").values, ElementsAre(1, 0, 1, 0, 1, 1));
  add_page(2, 0, 0);
  EXPECT_ERROR(read_raster_image(directory / "a.tif"), "page 3 differs");
}

TEST(RasterImage, DropsAlphaAndReadsPaletteIndicesAsLabels) {
  const TemporaryDirectory directory;
  const fs::path file = directory / "a.png";
  const auto write_pixels = [&](png_uint_32 format, const char* pixels) {
    png_image image{
        .version = PNG_IMAGE_VERSION, .width = 2, .height = 1, .format = format, .colormap_entries = 3};
    ASSERT_TRUE(png_image_write_to_file(&image, file.c_str(), 0, pixels, 0, "\0\0\0\x80\0\0\0\x80\0"));
  };
  const auto read_values = [&](Index channel_count) {
    return read_scan({}, ImageReader::from_name("NaturalImage2DIO"), std::array{file}, channel_count)
        .image.values;
  };
  write_pixels(PNG_FORMAT_RGBA, "\1\3\5\xff\2\4\6\x80");
  EXPECT_THAT(read_values(3), ElementsAre(1, 2, 3, 4, 5, 6));
  write_pixels(PNG_FORMAT_GA, "\1\xff\2\x80");
  EXPECT_THAT(read_values(1), ElementsAre(1, 2));
  write_pixels(PNG_FORMAT_RGB_COLORMAP, "\2\1");
  EXPECT_THAT(read_mask_file(file).values, ElementsAre(2, 1));
  EXPECT_THAT(read_values(3), ElementsAre(0, 128, 128, 0, 0, 0));
}

TEST(RasterImage, LogsAssumedSpacingWithoutSidecar) {
  const TemporaryDirectory directory;
  write_mask(directory / "a.tif", Mask(1, {2, 3, 4}, 1), {{.shape = {2, 3, 4}, .spacing = {5, 2, 2}}});
  fs::remove(directory / "a.json");
  const LoggingContext context;
  EXPECT_EQ(read_scan(context, ImageReader::from_name("Tiff3DIO"), std::array{directory / "a.tif"}, 1)
                .geometry.get_spacing(),
            (Spacing{1, 1, 1}));
  EXPECT_THAT(context.log_text, testing::HasSubstr("no a.json, so a spacing of 1 is assumed"));
}

}  // namespace
}  // namespace nnunet
