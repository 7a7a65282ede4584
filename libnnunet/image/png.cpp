// Reads the stored sample values of a PNG, ignoring display metadata such as gamma and sBIT.
#include <png.h>

#include <algorithm>

#include "base/error.h"
#include "image/stored_image.h"

namespace nnunet {
namespace {

class PngDecoder {
 public:
  explicit PngDecoder(std::string_view bytes) : remaining_bytes_(bytes) {
    png_set_read_fn(
        png, &remaining_bytes_, [](png_structp png_handle, png_bytep output, std::size_t requested_bytes) {
          std::string_view& remaining_bytes = *static_cast<std::string_view*>(png_get_io_ptr(png_handle));
          require(requested_bytes <= remaining_bytes.size(),
                  "the file is truncated: {} bytes remain; expected at least {}; copy it again",
                  remaining_bytes.size(), requested_bytes);
          std::copy_n(remaining_bytes.begin(), requested_bytes, output);
          remaining_bytes.remove_prefix(requested_bytes);
        });
  }
  PngDecoder(const PngDecoder&) = delete;
  PngDecoder& operator=(const PngDecoder&) = delete;
  ~PngDecoder() { png_destroy_read_struct(&png, &info, nullptr); }

  png_structp png = png_create_read_struct(
      PNG_LIBPNG_VER_STRING, nullptr,
      [](png_structp, const char* message) { fail("not a valid .png file: {}", message); },
      [](png_structp, const char*) {});
  png_infop info = png_create_info_struct(png);

 private:
  std::string_view remaining_bytes_;
};

}  // namespace

StoredImage read_png(const fs::path& file, ImageReadMode read_mode, HashingReader& file_reader) {
  const Bytes bytes = file_reader.read_file(file);
  PngDecoder decoder(as_string_view(bytes));
  png_structp png = decoder.png;
  png_infop info = decoder.info;
  png_read_info(png, info);
  const int bit_depth = png_get_bit_depth(png, info);
  // In a mask, palette indices and low-bit-depth values are labels. In an image they are expanded to 8-bit
  // colour or grey.
  if (read_mode != ImageReadMode::mask) {
    if (png_get_color_type(png, info) == PNG_COLOR_TYPE_PALETTE) {
      png_set_palette_to_rgb(png);
    } else if (png_get_channels(png, info) >= 3) {
      png_set_strip_16(png);  // nnU-Net reads colour PNGs as 8-bit
    } else if (bit_depth == 2 || bit_depth == 4) {
      png_set_expand_gray_1_2_4_to_8(png);
    }
  }
  png_set_packing(png);
  png_set_swap(png);
  const int pass_count = png_set_interlace_handling(png);
  png_read_update_info(png, info);

  StoredImage image;
  const Index height = png_get_image_height(png, info);
  image.grid = {.shape = {1, height, png_get_image_width(png, info)}, .dimension_count = 2};
  int unit = 0;
  png_get_sCAL(png, info, &unit, &image.grid.spacing[2], &image.grid.spacing[1]);
  image.channel_count = png_get_channels(png, info);
  image.is_interleaved = image.is_color = image.channel_count > 1;
  image.type = {'u', png_get_bit_depth(png, info) / 8};
  if (read_mode == ImageReadMode::header) return image;

  image.bytes.assign(image.get_value_count() * image.type.size_bytes, 0);
  const std::size_t row_bytes = png_get_rowbytes(png, info);
  for (Index row = 0; row < pass_count * height; ++row)
    png_read_row(png, reinterpret_cast<png_bytep>(&image.bytes[row % height * row_bytes]), nullptr);
  png_read_end(png, nullptr);
  return image;
}

}  // namespace nnunet
