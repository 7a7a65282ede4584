#include "report/canvas.h"

#include <algorithm>
#include <cmath>

namespace nnunet {
namespace {

// A bitmap font of 3 x 5 pixels. Each octal digit of a glyph is one row, from top to bottom.
constexpr std::string_view kGlyphCharacters = "0123456789.-abcdefghijklmnopqrstuvwxyz";
constexpr std::array<int, kGlyphCharacters.size()> kGlyphs{
    075557, 026227, 071747, 071717, 055711, 074717, 074757, 071122, 075757, 075717, 000002, 000700, 025755,
    065656, 034443, 065556, 074647, 074644, 034553, 055755, 072227, 011152, 055655, 044447, 057755, 065555,
    025552, 065644, 025573, 065655, 034216, 072222, 055557, 055552, 055775, 055255, 055222, 071247};

}  // namespace

void Canvas::fill_rectangle(Index top, Index left, Index height, Index width, Color color) {
  for (Index y = std::max<Index>(top, 0); y < std::min(top + height, height_); ++y) {
    for (Index x = std::max<Index>(left, 0); x < std::min(left + width, width_); ++x)
      pixels_[y * width_ + x] = color;
  }
}

// Encodes through a temporary file, because ITK cannot write to memory.
std::string Canvas::encode_png() const {
  const ScratchDirectory scratch_directory(fs::temp_directory_path());
  save(scratch_directory.get_path() / "picture.png");
  return std::string(as_string_view(read_file(scratch_directory.get_path() / "picture.png")));
}

void Canvas::draw_line(double y0, double x0, double y1, double x1, Color color) {
  const Index step_count = 1 + std::lround(std::max(std::abs(y1 - y0), std::abs(x1 - x0)));
  for (Index i = 0; i <= step_count; ++i) {
    const double fraction = static_cast<double>(i) / static_cast<double>(step_count);
    fill_rectangle(std::lround(std::lerp(y0, y1, fraction)), std::lround(std::lerp(x0, x1, fraction)), 2, 2,
                   color);
  }
}

void Canvas::draw_text(Index top, Index left, std::string_view text, Color color) {
  for (const char character : text) {
    const auto glyph_index = kGlyphCharacters.find(character);
    for (Index bit = 0; bit < 15 && glyph_index != std::string_view::npos; ++bit) {
      if (((kGlyphs[glyph_index] >> (14 - bit)) & 1) != 0)
        fill_rectangle(top + bit / 3 * 2, left + bit % 3 * 2, 2, 2, color);
    }
    left += kGlyphWidth;
  }
}

}  // namespace nnunet
