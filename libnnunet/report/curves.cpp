#include "report/curves.h"

#include <algorithm>
#include <cmath>

#include "report/canvas.h"

namespace nnunet {
namespace {

constexpr Index kWidth = 720, kPanelHeight = 200, kLeftMargin = 80, kRightMargin = 30, kTopMargin = 28,
                kBottomMargin = 22;
constexpr Color kTextColor{40, 40, 40}, kGridColor{225, 225, 225};
constexpr std::array<Color, 2> kCurveColors{{{0, 114, 178}, {213, 94, 0}}};

void draw_panel(Canvas& canvas, Index top, const std::vector<Curve>& curves) {
  double min_value = INFINITY, max_value = -INFINITY;
  Index last_epoch = 1;
  for (const Curve& curve : curves) {
    last_epoch = std::max(last_epoch, std::ssize(curve.values) - 1);
    for (const double value : curve.values) {
      if (std::isfinite(value))
        std::tie(min_value, max_value) = std::pair(std::min(min_value, value), std::max(max_value, value));
    }
  }
  if (min_value > max_value) return;
  if (min_value == max_value) max_value += std::max(std::abs(min_value), 1e-6);
  const auto to_pixel_y = [&](double value) {
    return static_cast<double>(top + kTopMargin) +
           (max_value - value) / (max_value - min_value) * (kPanelHeight - kTopMargin - kBottomMargin);
  };
  const auto to_pixel_x = [&](Index epoch) {
    return kLeftMargin + static_cast<double>(epoch * (kWidth - kLeftMargin - kRightMargin)) /
                             static_cast<double>(last_epoch);
  };
  for (Index tick = 0; tick <= 4; ++tick) {
    const double value = std::lerp(min_value, max_value, static_cast<double>(tick) / 4);
    canvas.fill_rectangle(std::lround(to_pixel_y(value)), kLeftMargin, 1, kWidth - kLeftMargin - kRightMargin,
                          kGridColor);
    canvas.draw_text(std::lround(to_pixel_y(value)) - 4, 4, fmt::format("{:9.4g}", value), kTextColor);
    canvas.draw_text(top + kPanelHeight - kBottomMargin + 8,
                     std::lround(to_pixel_x(last_epoch * tick / 4)) - 3,
                     std::to_string(last_epoch * tick / 4), kTextColor);
  }
  Index legend_x = kLeftMargin;
  for (std::size_t c = 0; c < curves.size(); ++c) {
    const auto& [name, values, x_values] = curves[c];
    canvas.draw_text(top + 10, legend_x, name, kCurveColors[c % kCurveColors.size()]);
    legend_x += (std::ssize(name) + 3) * Canvas::kGlyphWidth;
    for (Index i = 0, last_finite_index = -1; i < std::ssize(values); ++i) {
      if (!std::isfinite(values[i])) continue;
      const Index previous_index = last_finite_index < 0 ? i : last_finite_index;
      last_finite_index = i;
      canvas.draw_line(to_pixel_y(values[previous_index]), to_pixel_x(previous_index), to_pixel_y(values[i]),
                       to_pixel_x(i), kCurveColors[c % kCurveColors.size()]);
    }
  }
}

}  // namespace

void plot_curves(const fs::path& file, const Panels& panels) {
  Canvas canvas(kPanelHeight * std::ssize(panels), kWidth, {255, 255, 255});
  for (Index i = 0; i < std::ssize(panels); ++i) draw_panel(canvas, i * kPanelHeight, panels[i]);
  canvas.save(file);
}

}  // namespace nnunet
