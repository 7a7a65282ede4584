// Sorts DICOM slices by position, and validates that they form one regular grid.
#include <fmt/ranges.h>

#include <map>
#include <numbers>
#include <numeric>
#include <set>

#include "base/text.h"
#include "image/plugins/dicom_series.h"
#include "runtime/parallel.h"

namespace nnunet {
namespace {

constexpr double kToleranceVoxels = 0.25;  // in voxels; some scanners round positions to 0.1 mm

// The distance in mm from the origin of `grid` to that of `slice`, along `axis` of `grid`.
double compute_axis_offset(const Grid& grid, const DicomSlice& slice, int axis) {
  double sum = 0;
  for (int i = 0; i < 3; ++i) sum += (slice.grid.origin[i] - grid.origin[i]) * grid.directions[axis][i];
  return sum;
}

void check_single_series(std::span<const DicomSlice> slices) {
  std::map<std::string, std::pair<int, Index>> series_info_by_uid;
  for (const DicomSlice& slice : slices) {
    auto& [series_number, slice_count] = series_info_by_uid[slice.series_uid];
    series_number = parse_integer(slice.series_number).value_or(0);
    ++slice_count;
  }
  std::vector<std::string> series_descriptions;
  for (const auto& [uid, series_info] : series_info_by_uid)
    series_descriptions.push_back(
        fmt::format("number {} with {} slices", series_info.first, series_info.second));
  require(series_descriptions.size() == 1, "found {} DICOM series ({}); expected one per directory",
          series_descriptions.size(), fmt::join(series_descriptions, ", "));
}

void check_consistent_geometry(std::span<const DicomSlice> slices) {
  const DicomSlice& first_slice = slices[0];
  for (const DicomSlice& slice : slices) {
    if (!slice.grid.has_position) {
      fail(
          "{} of {} DICOM slices, such as {}, lack ImagePositionPatient (0020,0032) or "
          "ImageOrientationPatient (0020,0037), so they cannot be stacked",
          std::ranges::count_if(slices,
                                [](const DicomSlice& other_slice) { return !other_slice.grid.has_position; }),
          slices.size(), slice.get_name());
    }
  }
  for (const DicomSlice& slice : slices) {
    Grid translated_grid = slice.grid;
    translated_grid.origin = first_slice.grid.origin;
    if (translated_grid.shape == first_slice.grid.shape &&
        compute_grid_distance(first_slice.grid, translated_grid).max_voxels <= kToleranceVoxels)
      continue;
    fail(
        "{} and {} differ in size, pixel spacing or orientation, so they cannot be stacked; save each stack "
        "separately",
        first_slice.get_name(), slice.get_name());
  }
}

// Skips each file that has the geometry and the values of an earlier file of its series.
void skip_duplicate_files(std::span<DicomFile> files) {
  std::map<std::tuple<std::string, Point, std::array<Point, 3>, Shape>, const DicomSlice*> originals;
  for (DicomFile& file : files) {
    if (file.slices.empty() || !file.error.empty() || !file.slices[0].grid.has_position) continue;
    const DicomSlice& slice = file.slices[0];
    const auto [entry, is_new] = originals.emplace(
        std::tuple(slice.series_uid, slice.grid.origin, slice.grid.directions, slice.grid.shape), &slice);
    if (is_new) continue;
    if (!have_equal_values(*entry->second, slice)) return;  // the series will be rejected
    file = {.skip_reason = "copy of another file"};
  }
}

// Skips screen captures if there is any other image, and series without positions if there is a volume.
void skip_auxiliary_images(std::span<DicomFile> files) {
  std::map<std::string, Index> positioned_counts;  // by series
  bool has_scan = false;
  for (const DicomFile& file : files) {
    if (file.slices.empty() || file.is_capture) continue;
    has_scan = true;
    if (file.slices[0].grid.has_position)
      positioned_counts[file.slices[0].series_uid] += std::ssize(file.slices);
  }
  const bool has_volume =
      std::ranges::any_of(positioned_counts, [](const auto& entry) { return entry.second > 1; });
  for (DicomFile& file : files) {
    if (file.slices.empty()) continue;
    if (file.is_capture && has_scan) {
      file = {.skip_reason = "screen capture"};
    } else if (has_volume && !positioned_counts.contains(file.slices[0].series_uid)) {
      file = {.skip_reason = "image without a position, from another series"};
    }
  }
}

double compute_uniform_spacing(const Grid& grid, std::span<const DicomSlice> slices) {
  std::vector<double> z_offsets, gaps(slices.size());
  for (const DicomSlice& slice : slices) z_offsets.push_back(compute_axis_offset(grid, slice, 0));
  std::adjacent_difference(z_offsets.begin(), z_offsets.end(), gaps.begin());
  const auto [min_gap, max_gap] = std::minmax_element(gaps.begin() + 1, gaps.end());
  const auto get_slice_name = [&](auto gap, int side) {
    return slices[gap - gaps.begin() + side].get_name();
  };
  require(*min_gap > 1e-3,
          "{} and {} lie at the same position, as echoes or time points do; keep one of each",
          get_slice_name(min_gap, -1), get_slice_name(min_gap, 0));
  const double spacing = z_offsets.back() / static_cast<double>(slices.size() - 1);
  for (std::size_t z = 0; z < slices.size(); ++z) {
    require(std::abs(z_offsets[z] / spacing - static_cast<double>(z)) <= kToleranceVoxels &&
                *max_gap < 1.5 * *min_gap,
            "a slice is missing, or the slices are unevenly spaced: {} and {} are {:.4g} mm apart, and "
            "others {:.4g} mm",
            get_slice_name(max_gap, -1), get_slice_name(max_gap, 0), *max_gap, *min_gap);
  }
  return spacing;
}

void check_no_shear(const Grid& grid, std::span<const DicomSlice> slices) {
  // Starts at the last slice, which gives the most accurate tilt angle for the error message.
  for (auto z = std::ssize(slices) - 1; z > 0; --z) {
    const double y = compute_axis_offset(grid, slices[z], 1), x = compute_axis_offset(grid, slices[z], 2);
    require(std::hypot(y / grid.spacing[1], x / grid.spacing[2]) <= kToleranceVoxels,
            "the slices are sheared by {:.3g} degrees, as from a gantry tilt; resample the scan, as dcm2niix "
            "does",
            std::atan2(std::hypot(y, x), compute_axis_offset(grid, slices[z], 0)) * 180 / std::numbers::pi);
  }
}

}  // namespace

DicomSeries stack_slices(std::span<const fs::path> files) {
  std::vector<DicomFile> headers(files.size());
  parallel_for(std::ssize(files), [&](Index i) {
    headers[i] = with_error_context(files[i].filename().string(), [&] { return parse_dicom_file(files[i]); });
  });
  skip_auxiliary_images(headers);
  skip_duplicate_files(headers);
  DicomSeries series;
  auto& [grid, slices, skipped_files] = series;
  for (std::size_t i = 0; i < files.size(); ++i) {
    const std::string name = files[i].filename().string();
    require(headers[i].error.empty(), "{}: {}", name, headers[i].error);
    if (headers[i].slices.empty()) skipped_files[headers[i].skip_reason].push_back(name);
    std::ranges::move(std::exchange(headers[i].slices, {}), std::back_inserter(slices));
  }
  if (slices.empty())
    fail("there are no DICOM images{}{}", files.empty() ? "" : "; ", describe_skipped_files(skipped_files));
  check_single_series(slices);
  grid = slices[0].grid;
  if (slices.size() == 1) return series;

  check_consistent_geometry(slices);
  std::ranges::stable_sort(
      slices, {}, [&](const DicomSlice& slice) { return compute_axis_offset(series.grid, slice, 0); });
  grid.origin = slices[0].grid.origin;
  grid.shape[0] = std::ssize(slices);
  grid.spacing[0] = compute_uniform_spacing(grid, slices);
  check_no_shear(grid, slices);
  return series;
}

std::string describe_skipped_files(const SkippedDicomFiles& skipped_files) {
  std::vector<std::string> groups;
  for (const auto& [reason, names] : skipped_files)
    groups.push_back(fmt::format("skipped {} ({})", join_file_names(names), reason));
  return fmt::to_string(fmt::join(groups, "; "));
}

std::vector<fs::path> find_standalone_images(std::span<const fs::path> files, int dimension_count) {
  std::vector<fs::path> images;
  std::set<std::string> positioned_series;
  Index readable_count = 0;
  for (const fs::path& file : files) {
    DicomFile header;
    try {
      header = parse_dicom_file(file);
    } catch (const Error&) {
      images.push_back(file);  // reading it as a case reports the error
      continue;
    }
    if (header.slices.empty() || (header.is_capture && dimension_count == 3)) continue;
    const DicomSlice& slice = header.slices[0];
    if (slice.grid.has_position && !positioned_series.insert(slice.series_uid).second) return {};
    if (dimension_count == 3 && slice.frame_count == 1) return {};
    images.push_back(file);
    ++readable_count;
  }
  if (images.size() < 2 || readable_count == 0) images.clear();
  return images;
}

}  // namespace nnunet
