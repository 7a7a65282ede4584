#include "preprocess/properties.h"

#include <fmt/ranges.h>

#include "formats/tagged_json.h"

namespace nnunet {

// These keys are part of the .pkl file format, and are independent of the C++ field names.
// NOLINTBEGIN(misc-use-internal-linkage): nlohmann-json finds these by argument-dependent lookup
void to_json(Json& json, const NiftiTransforms& pose) {
  json["qform_code"] = pose.qform_code;
  json["sform_code"] = pose.sform_code;
  json["units"] = pose.units;
  json["pixdim"] = pose.pixdim;
  json["quaternion"] = pose.quaternion;
  json["sform"] = pose.sform;
}

void from_json(const Json& json, NiftiTransforms& pose) {
  json.at("qform_code").get_to(pose.qform_code);
  json.at("sform_code").get_to(pose.sform_code);
  json.at("units").get_to(pose.units);
  json.at("pixdim").get_to(pose.pixdim);
  json.at("quaternion").get_to(pose.quaternion);
  json.at("sform").get_to(pose.sform);
}

void to_json(Json& json, const Grid& grid) {
  json["shape"] = grid.shape;
  json["spacing"] = grid.spacing;
  json["origin"] = grid.origin;
  json["axes"] = grid.directions;
  json["dimensions"] = grid.dimension_count;
  json["placed"] = grid.has_position;
}

void from_json(const Json& json, Grid& grid) {
  json.at("shape").get_to(grid.shape);
  json.at("spacing").get_to(grid.spacing);
  json.at("origin").get_to(grid.origin);
  json.at("axes").get_to(grid.directions);
  json.at("dimensions").get_to(grid.dimension_count);
  json.at("placed").get_to(grid.has_position);
}

void to_json(Json& json, const AxisOrder& order) {
  json["source"] = order.source_axes;
  json["flip"] = order.is_flipped;
}

void from_json(const Json& json, AxisOrder& order) {
  json.at("source").get_to(order.source_axes);
  json.at("flip").get_to(order.is_flipped);
}
// NOLINTEND(misc-use-internal-linkage)

namespace {

using Affine = std::array<std::array<double, 4>, 4>;  // nibabel's convention: maps (x, y, z, 1) to RAS

Affine compute_affine(const Grid& grid) {
  Affine affine{{{}, {}, {}, {0, 0, 0, 1}}};
  for (int row = 0; row < 3; ++row) {
    const double sign = row < 2 ? -1 : 1;
    for (int axis = 0; axis < 3; ++axis)
      affine[row][2 - axis] = sign * grid.directions[axis][row] * grid.spacing[axis];
    affine[row][3] = sign * grid.origin[row];
  }
  return affine;
}

Grid make_grid_from_affine(const Affine& affine, const Shape& shape) {
  Grid grid{.shape = shape, .origin = {-affine[0][3], -affine[1][3], affine[2][3]}};
  for (int axis = 0; axis < 3; ++axis) {
    const double length = grid.spacing[axis] =
        std::hypot(affine[0][2 - axis], affine[1][2 - axis], affine[2][2 - axis]);
    grid.directions[axis] = {-affine[0][2 - axis] / length, -affine[1][2 - axis] / length,
                             affine[2][2 - axis] / length};
  }
  return grid;
}

// Writes the geometry in the form that nnU-Net's `reader` stores: "nibabel_stuff" or "sitk_stuff".
void write_reader_metadata(PickleWriter& pickle, const ImageReader& reader,
                           const ImageGeometry& image_geometry) {
  const Grid grid = image_geometry.get_grid();
  const bool is_reoriented = reader.name.ends_with("WithReorient");
  if (reader.is_nibabel()) {
    const auto write_matrix = [&](const char* key, const Affine& affine) {
      pickle.write_value(key).write_array({ElementType::from_type<double>(), {4, 4}, as_byte_view(affine)});
    };
    pickle.write_value("nibabel_stuff").open_dict();
    write_matrix("original_affine", compute_affine(is_reoriented ? image_geometry.stored_grid : grid));
    if (is_reoriented) write_matrix("reoriented_affine", compute_affine(grid));
    pickle.close_dict();
  } else if (reader.is_itk()) {
    Json spacing, origin, direction;
    for (int i = 0; i < grid.dimension_count; ++i) {
      spacing.push_back(grid.spacing[2 - i]);
      origin.push_back(grid.origin[i]);
      for (int j = 0; j < grid.dimension_count; ++j) direction.push_back(grid.directions[2 - j][i]);
    }
    pickle.write_value("sitk_stuff").open_dict();
    pickle.write_value("spacing")
        .write_tuple(spacing)
        .write_value("origin")
        .write_tuple(origin)
        .write_value("direction")
        .write_tuple(direction);
    if (is_reoriented)
      pickle.write_value("original_orientation")
          .write_value(get_orientation_code(image_geometry.stored_grid));
    pickle.close_dict();
  }
}

ImageGeometry parse_reader_metadata(const PickleValue& properties, const Shape& shape) {
  Grid grid{.shape = shape};
  AxisOrder stored_axis_order;
  if (const PickleValue* nibabel_metadata = properties.find("nibabel_stuff")) {
    const Json json = nibabel_metadata->to_json();
    const auto original_affine = get_json_field<Affine>(json, "original_affine");
    grid = make_grid_from_affine(get_json_field(json, "reoriented_affine", original_affine), shape);
    stored_axis_order = compute_reorientation(grid, make_grid_from_affine(original_affine, shape));
  } else if (const PickleValue* itk_metadata = properties.find("sitk_stuff")) {
    const Json json = itk_metadata->to_json();
    const Json& spacing = get_json_member(json, "spacing");
    const int spacing_length = static_cast<int>(spacing.size());
    grid.dimension_count = std::clamp(spacing_length, 2, 3);
    for (int i = 0; i < grid.dimension_count; ++i) {
      grid.spacing[2 - i] = spacing.at(i);
      grid.origin[i] = get_json_member(json, "origin").at(i);
      for (int j = 0; j < grid.dimension_count; ++j)
        grid.directions[2 - j][i] = get_json_member(json, "direction").at(i * spacing_length + j);
    }
    if (json.contains("original_orientation"))
      stored_axis_order =
          compute_reorientation(grid, get_json_field<std::string>(json, "original_orientation"));
  } else {
    grid.has_position = false;
    grid.dimension_count = shape[0] == 1 ? 2 : 3;
  }
  if (grid.dimension_count == 3) grid.spacing = properties.at("spacing").to_json().get<Spacing>();
  return {reorder_axes(grid, stored_axis_order), stored_axis_order.get_inverse()};
}

Json read_pickle_extras(const PickleValue& properties) {
  const PickleValue* extras = properties.find(kExtraKey);
  return extras != nullptr ? get_extra_fields({{kExtraKey, extras->to_json()}}) : Json::object();
}

template <class Parser>
auto parse_properties_file(const fs::path& file, Parser parser) {
  const Bytes bytes = read_file(file);
  return with_error_context(file.string(), [&] {
    if (file.extension() != ".json") return parser(Pickle(as_string_view(bytes)).get_root());
    ObjectStore objects;
    return parser(parse_tagged_json(as_string_view(bytes), objects));
  });
}

}  // namespace

std::optional<std::string> parse_properties_file_name(const std::string& file_name) {
  for (const std::string_view suffix : kPropertiesSuffixes) {
    if (file_name.ends_with(suffix)) return file_name.substr(0, file_name.size() - suffix.size());
  }
  return std::nullopt;
}

fs::path find_properties_file(const fs::path& directory, const std::string& name) {
  const fs::path pickle_file = directory / (name + kPropertiesSuffixes[0]),
                 json_file = directory / (name + kPropertiesSuffixes[1]);
  return fs::exists(json_file) && (!fs::exists(pickle_file) ||
                                   fs::last_write_time(json_file) >= fs::last_write_time(pickle_file))
             ? json_file
             : pickle_file;
}

void write_properties(const fs::path& file, const ImageReader& reader, const CaseGeometry& geometry,
                      std::span<const ClassLocations> locations, const std::string& stamp) {
  const ImageGeometry& image_geometry = geometry.image_geometry;
  const auto& [begin, end] = geometry.crop_box;
  PickleWriter pickle;
  pickle.open_dict();
  write_reader_metadata(pickle, reader, image_geometry);
  pickle.write_value("spacing").write_value(image_geometry.get_spacing());
  pickle.write_value("shape_before_cropping").write_tuple(geometry.get_uncropped_shape());
  pickle.write_value("bbox_used_for_cropping")
      .write_value({{begin[0], end[0]}, {begin[1], end[1]}, {begin[2], end[2]}});
  pickle.write_value("shape_after_cropping_and_before_resampling").write_tuple(geometry.crop_box.get_shape());
  if (!locations.empty()) {
    pickle.write_value("class_locations").open_dict();
    for (const auto& [target, voxels] : locations) {
      if (target.is_tuple) {
        pickle.write_tuple(target.labels);
      } else {
        pickle.write_value(target.labels[0]);
      }
      std::vector<std::array<Index, 4>> rows(voxels.size());
      std::ranges::transform(voxels, rows.begin(), [](const auto& voxel) {
        return std::array<Index, 4>{0, voxel[0], voxel[1], voxel[2]};
      });
      pickle.write_array({ElementType::from_type<Index>(), {std::ssize(rows), 4}, as_byte_view(rows)});
    }
    pickle.close_dict();
  }
  Json extras;
  set_extra_field(extras, "grid", image_geometry.stored_grid);
  set_extra_field(extras, "order", image_geometry.axis_order);
  if (image_geometry.stored_grid.nifti_transforms)
    set_extra_field(extras, "nifti", *image_geometry.stored_grid.nifti_transforms);
  set_extra_field(extras, "stamp", stamp);
  write_file(file, pickle.write_value(kExtraKey).write_value(extras[kExtraKey]).close_dict().finish());
}

CaseGeometry read_case_geometry(const fs::path& file, const AxisOrder& transpose) {
  return parse_properties_file(file, [&](const PickleValue& properties) {
    const auto shape = properties.at("shape_before_cropping").to_json().get<Shape>();
    const auto box =
        properties.at("bbox_used_for_cropping").to_json().get<std::array<std::array<Index, 2>, 3>>();
    compute_element_count(shape);  // throws if the shape is invalid or too large
    CaseGeometry geometry{.transpose = transpose};
    for (int axis = 0; axis < 3; ++axis) {
      require(
          0 <= box[axis][0] && box[axis][0] < box[axis][1] && box[axis][1] <= shape[axis],
          "\"bbox_used_for_cropping\" is [{}, {}) along axis {}; expected a non-empty range within [0, {})",
          box[axis][0], box[axis][1], axis, shape[axis]);
      std::tie(geometry.crop_box.begin[axis], geometry.crop_box.end[axis]) =
          std::pair(box[axis][0], box[axis][1]);
    }
    if (const Json extras = read_pickle_extras(properties); extras.contains("grid")) {
      geometry.image_geometry = {extras["grid"].get<Grid>(),
                                 get_json_member(extras, "order").get<AxisOrder>()};
      if (extras.contains("nifti"))
        geometry.image_geometry.stored_grid.nifti_transforms = extras["nifti"].get<NiftiTransforms>();
    } else {
      geometry.image_geometry =
          parse_reader_metadata(properties, transpose.get_inverse().permute_values(shape));
    }
    const int dimension_count = geometry.image_geometry.stored_grid.dimension_count;
    require(
        std::ranges::is_permutation(geometry.image_geometry.axis_order.source_axes, AxisOrder().source_axes),
        "the stored axis order {} is not a permutation of [0, 1, 2]",
        geometry.image_geometry.axis_order.source_axes);
    require(
        geometry.get_uncropped_shape() == shape,
        "\"shape_before_cropping\" is {}, but the stored grid has shape {} after the plans' transposition {}",
        shape, geometry.get_uncropped_shape(), transpose.source_axes);
    require(
        dimension_count == 3 || (dimension_count == 2 && geometry.image_geometry.stored_grid.shape[0] == 1),
        "the stored grid has {} dimensions and shape {}; expected 3 dimensions, or 2 with a depth of 1",
        dimension_count, geometry.image_geometry.stored_grid.shape);
    return geometry;
  });
}

std::vector<ClassLocations> read_class_locations(const fs::path& file) {
  return parse_properties_file(file, [](const PickleValue& properties) {
    std::vector<ClassLocations> locations;
    if (properties.find("class_locations") == nullptr) return locations;
    const PickleValue& entries = properties.at("class_locations");
    for (std::size_t i = 0; i < entries.items.size(); i += 2) {
      const Json key = entries.get_item(i).to_json();
      ClassLocations& entry =
          locations.emplace_back(ClassLocations{{"", {key.begin(), key.end()}, key.is_array()}});
      const PickleValue& rows = entries.get_item(i + 1);
      if (rows.kind == PickleValue::Kind::sequence && rows.items.empty()) continue;
      const ArrayView array = rows.to_array();
      require(array.validate_extent() == 0 || (array.shape.size() == 2 && array.shape[1] == 4),
              "an array in \"class_locations\" has shape {}; expected [N, 4]", array.shape);
      const Buffer<Index> values = array.to_buffer<Index>();
      entry.voxels.resize(values.size() / 4);
      for (std::size_t row = 0; row < entry.voxels.size(); ++row) {
        for (int axis = 0; axis < 3; ++axis)
          entry.voxels[row][axis] = static_cast<std::int32_t>(values[4 * row + 1 + axis]);
      }
    }
    return locations;
  });
}

std::string read_stamp(const fs::path& file) {
  if (!fs::exists(file)) return "";
  try {
    return parse_properties_file(file, [](const PickleValue& properties) {
      return get_json_field<std::string>(read_pickle_extras(properties), "stamp", "");
    });
  } catch (const Error&) {
    return "";
  }
}

}  // namespace nnunet
