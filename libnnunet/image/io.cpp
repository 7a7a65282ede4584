#include "image/io.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "base/vectorize.h"
#include "image/label_layers.h"
#include "image/stored_image.h"

namespace nnunet {
namespace {

constexpr double kGridTolerance = 0.1;  // in voxels; allows for rounded values in headers

template <class T>
Volume<T> decode_volume(const StoredImage& image) {
  const Index voxel_count = compute_voxel_count(image.grid.shape);
  ArrayView array{image.type, {image.channel_count, voxel_count}, image.get_voxel_data()};
  if (image.is_interleaved) array.strides = {1, image.channel_count};
  Volume<T> volume(image.channel_count, image.grid.shape, array.to_buffer<T>());
  if (image.slope != 1 || image.intercept != 0) {
    for (T& value : volume.values) value = static_cast<T>(value * image.slope + image.intercept);
  }
  return volume;
}

// While `volume` has more than `target_channel_count` channels, drops alpha and then merges identical R, G
// and B channels.
template <class T>
void reduce_color_channels(Volume<T>& volume, Index target_channel_count) {
  if (volume.channel_count > target_channel_count && volume.channel_count % 2 == 0) --volume.channel_count;
  if (volume.channel_count == 3 && target_channel_count < 3 &&
      std::ranges::equal(volume.get_channel(0), volume.get_channel(1)) &&
      std::ranges::equal(volume.get_channel(0), volume.get_channel(2))) {
    volume.channel_count = 1;
  }
  volume.values.resize(volume.channel_count * volume.get_voxel_count());
}

NNUNET_VECTORIZED Index zero_non_finite(std::span<float> values) {
  Index non_finite_count = 0;
  for (float& value : values) {
    const bool is_finite = std::abs(value) <= std::numeric_limits<float>::max();
    non_finite_count += is_finite ? 0 : 1;
    value = is_finite ? value : 0;
  }
  return non_finite_count;
}

void replace_non_finite(const Context& context, std::string_view name, Image& image) {
  const Index non_finite_count = zero_non_finite(image.values);
  require(non_finite_count < std::ssize(image.values), "all {} voxels are NaN or infinite", non_finite_count);
  if (non_finite_count > 0)
    context.log("{}: {} voxels that are NaN or infinite are read as 0", name, non_finite_count);
}

// The axis order that aligns a file's `grid` with `target`. Throws if the two grids do not match.
AxisOrder compute_alignment(const ImageReader& reader, const Grid& grid, const ImageGeometry& target) {
  const bool use_header = !reader.trust_arrays && grid.has_position && target.stored_grid.has_position;
  const AxisOrder order = use_header ? compute_reorientation(grid, target.stored_grid) : AxisOrder{};
  const Grid aligned_grid = reorder_axes(grid, order);
  require(aligned_grid.shape == target.stored_grid.shape,
          "shape is {} (z, y, x); expected {}, the shape of the target image", aligned_grid.shape,
          target.stored_grid.shape);
  if (use_header) {
    const GridDistance distance = compute_grid_distance(target.stored_grid, aligned_grid);
    require(distance.max_voxels <= kGridTolerance,
            "the voxel grid is offset by up to {:.3g} mm ({:.3g} voxels) from the target image, and the "
            "tolerance is {} voxels; resample the file onto that image, or pass `trust_arrays` if only the "
            "header is wrong",
            distance.max_millimeters, distance.max_voxels, kGridTolerance);
  }
  return order.compose_with(target.axis_order);
}

Mask decode_labels(const StoredImage& stored_image) {
  const bool is_label_type =
      stored_image.type.kind != 'f' &&
      (stored_image.type.size_bytes == 1 || stored_image.type == ElementType::from_type<Label>());
  if (is_label_type && stored_image.slope == 1 && stored_image.intercept == 0)
    return decode_volume<Label>(stored_image);
  const Image values = decode_volume<float>(stored_image);
  Mask mask(values.channel_count, values.shape);
  std::ranges::transform(values.values, mask.values.begin(), [](float value) {
    const auto label =
        static_cast<Label>(std::abs(value) < INT16_MAX ? value + std::copysign(0.5F, value) : 0);
    if (!(std::abs(value - static_cast<float>(label)) < 1e-3F)) {
      fail("not a label map: a voxel has the value {}; expected an integer below {}", value, INT16_MAX);
    }
    return label;
  });
  return mask;
}

// Records the SUV conversion of the next channel to be appended to `scan`, whose axes `order` reorders.
void add_suv_conversion(Scan& scan, SuvConversion conversion, const AxisOrder& order) {
  conversion.channel_index = scan.image.channel_count;
  conversion.slice_axis =
      static_cast<int>(std::ranges::find(order.source_axes, 0) - order.source_axes.begin());
  if (order.is_flipped[conversion.slice_axis]) std::ranges::reverse(conversion.slice_factors);
  scan.suv_conversions.push_back(std::move(conversion));
}

}  // namespace

ImageReader ImageReader::from_name(const std::string& name) {
  const std::vector<std::string> reader_names{"NaturalImage2DIO", "SimpleITKIO", "SimpleITKIOWithReorient",
                                              "Tiff3DIO",         "NibabelIO",   "NibabelIOWithReorient"};
  require(std::ranges::contains(reader_names, name), "unknown image reader {:?}; {}", name,
          format_suggestion(name, reader_names));
  return {name, name.ends_with("WithReorient") ? "RAS" : ""};
}

ImageReader ImageReader::from_extension(const std::string& extension) {
  const std::string normalized_extension =
      with_error_context(extension, [&] { return require_image_extension(extension); });
  if (normalized_extension == ".tiff") return from_name("Tiff3DIO");
  return from_name(is_raster_extension(normalized_extension) ? "NaturalImage2DIO"
                   : normalized_extension == ".nii"          ? "NibabelIO"
                                                             : "SimpleITKIO");
}

ImageReader select_reader(const std::string& extension, int dimension_count) {
  if (!get_image_extension(extension).starts_with(".tif")) return ImageReader::from_extension(extension);
  return ImageReader::from_name(dimension_count == 3 ? "Tiff3DIO" : "NaturalImage2DIO");
}

Spacing ImageGeometry::get_spacing() const {
  Spacing spacing = use_unit_spacing ? Spacing{1, 1, 1} : axis_order.permute_values(stored_grid.spacing);
  if (stored_grid.dimension_count == 2 || use_unit_spacing)
    spacing[0] = 999 * std::max(spacing[1], spacing[2]);
  return spacing;
}

ImageGeometry read_image_geometry(const ImageReader& reader, const fs::path& file) {
  return with_error_context(file.string(), [&] {
    const StoredImage stored_image = read_stored_image(reader, file, ImageReadMode::header);
    return make_image_geometry(reader, stored_image.grid, stored_image.channel_count);
  });
}

Scan read_scan(const Context& context, const ImageReader& reader, std::span<const fs::path> files,
               Index channel_count) {
  Scan scan;
  std::vector<std::string> hashes;
  for (const fs::path& file : files) {
    with_error_context(file.string(), [&] {
      const StoredImage stored_image =
          read_stored_image(reader, file, ImageReadMode::image, &hashes.emplace_back());
      if (!stored_image.warnings.empty()) context.log("{}: {}", file.string(), stored_image.warnings);
      Image image = decode_volume<float>(stored_image);
      if (stored_image.is_color && channel_count > 0)
        reduce_color_channels(image, channel_count / std::ssize(files));
      if (stored_image.type.kind == 'f' || stored_image.slope != 1 || stored_image.intercept != 0)
        replace_non_finite(context, file.string(), image);
      const bool is_first = scan.image.empty();
      if (is_first)
        scan.geometry = make_image_geometry(reader, stored_image.grid, stored_image.channel_count);
      const AxisOrder order =
          is_first ? scan.geometry.axis_order : compute_alignment(reader, stored_image.grid, scan.geometry);
      if (stored_image.suv_conversion) add_suv_conversion(scan, *stored_image.suv_conversion, order);
      image = reorder_axes(std::move(image), order);
      if (is_first) {
        scan.image = std::move(image);
        return;
      }
      scan.image.values.insert(scan.image.values.end(), image.values.begin(), image.values.end());
      scan.image.channel_count += image.channel_count;
    });
  }
  require(channel_count == 0 || scan.image.channel_count == channel_count,
          "{} gives {} channels, where dataset.json declares {}", files.front().string(),
          scan.image.channel_count, channel_count);
  scan.content_hash = combine_hashes(hashes);
  return scan;
}

ImageGeometry make_image_geometry(const ImageReader& reader, const Grid& grid, Index channel_count) {
  check_grid(grid);
  const bool should_reorient = !reader.orientation.empty() && grid.has_position && grid.dimension_count == 3;
  return {grid, should_reorient ? compute_reorientation(grid, reader.orientation) : AxisOrder{},
          channel_count, reader.use_unit_spacing};
}

Scan make_scan(const Context& context, const ImageGeometry& geometry, Image image) {
  replace_non_finite(context, "The image", image);
  return {geometry, reorder_axes(std::move(image), geometry.axis_order)};
}

Mask read_mask(const ImageReader& reader, const fs::path& file, const ImageGeometry& target,
               std::string* content_hash, std::span<const NamedLabel> named_labels) {
  return with_error_context(file.string(), [&] {
    const StoredImage stored_image = read_stored_image(reader, file, ImageReadMode::mask, content_hash);
    Mask mask = decode_labels(stored_image);
    if (stored_image.is_color) reduce_color_channels(mask, 1);
    require(!stored_image.is_color || mask.channel_count == 1,
            "not a label map: the image has {} colour channels; expected 1 channel", mask.channel_count);
    merge_label_layers(mask, stored_image.segments, named_labels);
    return reorder_axes(std::move(mask), compute_alignment(reader, stored_image.grid, target));
  });
}

bool is_plain_label_map(const ImageReader& reader, const fs::path& file) {
  const StoredImage stored_image = with_error_context(
      file.string(), [&] { return read_stored_image(reader, file, ImageReadMode::header); });
  return stored_image.channel_count == 1 && stored_image.segments.empty();
}

void write_mask(const fs::path& file, Mask mask, const ImageGeometry& geometry) {
  mask = reorder_axes(std::move(mask), geometry.axis_order.get_inverse());
  require(mask.shape == geometry.stored_grid.shape,
          "the mask for {} has shape {} (z, y, x); expected {}, the shape of the image", file.string(),
          mask.shape, geometry.stored_grid.shape);
  const int max_label = std::ranges::max(mask.values);
  check_writable(file, geometry.stored_grid, max_label);
  if (max_label > UINT8_MAX)
    return write_stored_image(file, geometry.stored_grid, {'u', 2}, as_byte_view(mask.values));
  const Buffer<std::uint8_t> uint8_labels(mask.values.begin(), mask.values.end());
  write_stored_image(file, geometry.stored_grid, {'u', 1}, as_byte_view(uint8_labels));
}

void write_image(const fs::path& file, Image image, const ImageGeometry& geometry) {
  image = reorder_axes(std::move(image), geometry.axis_order.get_inverse());
  write_stored_image(file, geometry.stored_grid, ElementType::from_type<float>(),
                     as_byte_view(image.get_channel(0)));
}

void write_png(const fs::path& file, Index height, Index width, std::string_view pixels) {
  write_stored_image(file, {.shape = {1, height, width}, .dimension_count = 2}, {'u', 1}, pixels, 3);
}

void split_channels(const fs::path& file, std::span<const fs::path> files) {
  const StoredImage stored_image =
      with_error_context(file.string(), [&] { return read_stored_image({}, file, ImageReadMode::image); });
  require(stored_image.channel_count == std::ssize(files), "{} has {} channels where {} are declared",
          file.string(), stored_image.channel_count, files.size());
  const bool can_copy_bytes = !stored_image.is_interleaved && !stored_image.type.is_byte_swapped &&
                              stored_image.type != ElementType{'f', 2} && stored_image.slope == 1 &&
                              stored_image.intercept == 0;
  const Image decoded_image = can_copy_bytes ? Image() : decode_volume<float>(stored_image);
  const ElementType type = can_copy_bytes ? stored_image.type : ElementType::from_type<float>();
  const Index channel_bytes = compute_voxel_count(stored_image.grid.shape) * type.size_bytes;
  for (Index c = 0; c < stored_image.channel_count; ++c) {
    write_stored_image(files[c], stored_image.grid, type,
                       (can_copy_bytes ? stored_image.get_voxel_data() : as_byte_view(decoded_image.values))
                           .substr(c * channel_bytes, channel_bytes));
  }
}

}  // namespace nnunet
