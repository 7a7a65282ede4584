// An RGB image with minimal drawing operations for plots and overlays.
#pragma once

#include "image/io.h"

namespace nnunet {

using Color = std::array<std::uint8_t, 3>;

class Canvas {
 public:
  Canvas(Index height, Index width, Color background)
      : height_(height), width_(width), pixels_(height * width, background) {}

  // Pixels outside the canvas are clipped.
  void fill_rectangle(Index top, Index left, Index height, Index width, Color color);
  void draw_line(double y0, double x0, double y1, double x1, Color color);

  // The font has digits, lower-case letters, '.' and '-'. Each glyph is kGlyphWidth pixels wide and 10 high.
  static constexpr Index kGlyphWidth = 8;
  void draw_text(Index top, Index left, std::string_view text, Color color);

  Index get_height() const { return height_; }
  Index get_width() const { return width_; }
  std::string encode_png() const;
  void save(const fs::path& file) const { write_png(file, height_, width_, as_byte_view(pixels_)); }

 private:
  Index height_, width_;
  std::vector<Color> pixels_;
};

}  // namespace nnunet
