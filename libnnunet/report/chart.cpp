#include "report/chart.h"

#include <fmt/format.h>
#include <array>
#include <tuple>

#include <algorithm>
#include <cmath>

#include "report/table.h"

namespace nnunet {
namespace {

constexpr double kWidth = 480, kLeftMargin = 62, kRightMargin = 18, kPlotTop = 30, kPlotBottom = 230,
                 kLegendLineHeight = 16;
constexpr std::array kCurveColors{"#0072b2", "#d55e00", "#009e73", "#cc79a7",
                                  "#e69f00", "#56b4e9", "#555555"};

// The range of one axis. `round_to_ticks` picks a step of 1, 2 or 5 times a power of ten, and extends the
// range to multiples of it.
struct ChartAxis {
  double lower_bound = INFINITY, upper_bound = -INFINITY, tick_step = 1;

  void include_value(double value) {
    std::tie(lower_bound, upper_bound) =
        std::pair(std::fmin(lower_bound, value), std::fmax(upper_bound, value));
  }

  void round_to_ticks(double min_tick_step) {
    if (lower_bound > upper_bound) lower_bound = upper_bound = 0;
    const double raw_step = (upper_bound > lower_bound ? upper_bound - lower_bound
                                                       : std::max(std::abs(lower_bound), 1e-9)) /
                            5,
                 power_of_ten = std::pow(10, std::floor(std::log10(raw_step)));
    tick_step = std::max(min_tick_step, power_of_ten * (raw_step > 5 * power_of_ten   ? 10
                                                        : raw_step > 2 * power_of_ten ? 5
                                                        : raw_step > power_of_ten     ? 2
                                                                                      : 1));
    lower_bound = tick_step * std::floor(lower_bound / tick_step);
    upper_bound = std::max(lower_bound + tick_step, tick_step * std::ceil(upper_bound / tick_step));
  }

  double normalize_value(double value) const { return (value - lower_bound) / (upper_bound - lower_bound); }

  std::vector<double> compute_ticks() const {
    std::vector<double> values(std::lround((upper_bound - lower_bound) / tick_step) + 1);
    for (std::size_t i = 0; i < values.size(); ++i)
      values[i] = tick_step * (std::round(lower_bound / tick_step) + static_cast<double>(i)) + 0.0;
    return values;
  }
};

std::string format_svg_text(double x, double y, std::string_view anchor, std::string_view text,
                            std::string_view color = "#222") {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}" fill="{}">{}</text>)", x, y, anchor,
                     color, escape_html(text));
}

}  // namespace

std::string Chart::to_svg() const {
  std::vector<std::vector<std::array<double, 2>>> points;
  ChartAxis x_axis, y_axis;
  for (const Curve& curve : curves) {
    auto& curve_points = points.emplace_back();
    for (std::size_t i = 0; i < curve.values.size(); ++i) {
      const double x = curve.x_values.empty() ? static_cast<double>(i) : curve.x_values[i];
      if (!std::isfinite(x + curve.values[i])) continue;
      curve_points.push_back({is_log_x ? std::log2(x) : x, curve.values[i]});
      x_axis.include_value(curve_points.back()[0]);
      y_axis.include_value(curve_points.back()[1]);
    }
  }
  x_axis.round_to_ticks(has_lines ? 1 : 0);
  y_axis.round_to_ticks(0);
  const auto to_pixel_x = [&](double x) {
    return std::lerp(kLeftMargin, kWidth - kRightMargin, x_axis.normalize_value(x));
  };
  const auto to_pixel_y = [&](double y) {
    return std::lerp(kPlotBottom, kPlotTop, y_axis.normalize_value(y));
  };
  const double height = kPlotBottom + 44 + kLegendLineHeight * static_cast<double>(curves.size());
  std::string svg = fmt::format(
      R"(<svg xmlns="http://www.w3.org/2000/svg" width="{0}" height="{1}" viewBox="0 0 {0} {1}" font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>)",
      kWidth, height);
  svg += format_svg_text(kLeftMargin, 16, "start", title) +
         format_svg_text((kLeftMargin + kWidth - kRightMargin) / 2, kPlotBottom + 32, "middle", x_label);
  for (const double y : y_axis.compute_ticks()) {
    svg += fmt::format(R"(<path d="M{} {:.1f}H{}" stroke="#ddd"/>)", kLeftMargin, to_pixel_y(y),
                       kWidth - kRightMargin) +
           format_svg_text(kLeftMargin - 6, to_pixel_y(y) + 4, "end", fmt::format("{:.5g}", y));
  }
  for (const double x : x_axis.compute_ticks())
    svg += format_svg_text(to_pixel_x(x), kPlotBottom + 16, "middle",
                           fmt::format("{:.5g}", is_log_x ? std::exp2(x) : x));
  for (std::size_t c = 0; c < curves.size(); ++c) {
    const char* color = kCurveColors[c % kCurveColors.size()];
    std::string polyline_points, marker_path;
    for (const auto& [x, y] : points[c]) {
      polyline_points += fmt::format("{:.1f},{:.1f} ", to_pixel_x(x), to_pixel_y(y));
      marker_path += fmt::format("M{:.1f} {:.1f}h0", to_pixel_x(x), to_pixel_y(y));
    }
    if (has_lines)
      svg += fmt::format(R"(<polyline points="{}" fill="none" stroke="{}" stroke-width="1.5"/>)",
                         polyline_points, color);
    if (!has_lines || points[c].size() < 20)
      svg += fmt::format(R"(<path d="{}" stroke="{}" stroke-width="5" stroke-linecap="round"/>)", marker_path,
                         color);
    svg += format_svg_text(kLeftMargin, kPlotBottom + 50 + kLegendLineHeight * static_cast<double>(c),
                           "start", curves[c].name, color);
  }
  return svg + "</svg>\n";
}

}  // namespace nnunet
