#include "dataset/reader_choice.h"

#include <fmt/ranges.h>

#include <set>

namespace nnunet {

namespace {

std::set<std::string> collect_orientations(std::span<const Grid> grids) {
  std::set<std::string> orientations;
  for (const Grid& grid : grids) {
    if (has_orientation(grid)) orientations.insert(get_orientation_code(grid));
  }
  return orientations;
}

}  // namespace

std::string find_common_orientation(std::span<const Grid> grids) {
  const std::set<std::string> orientations = collect_orientations(grids);
  return orientations.size() == 1 ? *orientations.begin() : "";
}

ImageReader choose_dataset_reader(const Context& context, const DatasetDescription& description,
                                  std::span<const Grid> grids, bool keep_stored_orientation) {
  const auto requested_name =
      get_json_field<std::string>(description.json, "overwrite_image_reader_writer", "");
  const bool is_requested = !requested_name.empty() && requested_name != "None";
  ImageReader reader = description.get_reader();
  const bool has_volumes = std::ranges::any_of(grids, [](const Grid& grid) { return grid.shape[0] > 1; });
  if (!is_requested && !grids.empty())
    reader = select_reader(description.file_extension,
                           std::ranges::max(grids, {}, &Grid::dimension_count).dimension_count);
  const std::set<std::string> orientations = collect_orientations(grids);
  if (!reader.orientation.empty() || orientations.empty()) return reader;

  // A dataset of single slices is planned as 2D only if the axis of length 1 stays z, and cases without an
  // orientation cannot be reoriented along with the others.
  const bool can_reorient = has_volumes && std::ranges::all_of(grids, has_orientation);
  if (orientations.size() == 1 && (keep_stored_orientation || is_requested || !can_reorient)) {
    reader.orientation = *orientations.begin();
    return reader;
  }
  reader = ImageReader::from_name(reader.is_nibabel() ? "NibabelIOWithReorient" : "SimpleITKIOWithReorient");
  if (orientations.size() > 1)
    context.log("The cases are stored in different orientations ({}), so {} will bring them to RAS",
                fmt::join(orientations, ", "), reader.name);
  return reader;
}

}  // namespace nnunet
