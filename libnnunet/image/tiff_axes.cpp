#include "image/tiff_axes.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/text.h"
#include "formats/array.h"
#include "formats/json.h"
#include "image/extensions.h"

namespace nnunet {
namespace {

std::vector<TiffAxis> parse_imagej_axes(std::string_view description) {
  const auto get_size = [&](std::string_view key) -> Index {
    return parse_integer(find_header_value(description, key)).value_or(1);
  };
  std::vector<TiffAxis> axes{
      {'T', get_size("frames=")}, {'Z', get_size("slices=")}, {'C', get_size("channels=")}};
  if (std::ranges::all_of(axes, [](const TiffAxis& axis) { return axis.size == 1; }))
    return {{'Z', get_size("images=")}};
  return axes;
}

// The start tags of the XML elements called `name`, with any namespace prefix.
std::vector<std::string_view> find_start_tags(std::string_view xml, std::string_view name) {
  std::vector<std::string_view> tags;
  for (std::size_t begin = 0; (begin = xml.find('<', begin)) != std::string_view::npos;) {
    const std::string_view tag = xml.substr(begin + 1, xml.find('>', begin) - begin - 1);
    const std::string_view qualified_name = tag.substr(0, tag.find_first_of(" \t\r\n/"));
    if (qualified_name.substr(qualified_name.rfind(':') + 1) == name) tags.push_back(tag);
    begin += tag.size() + 1;
  }
  return tags;
}

std::string_view get_attribute(std::string_view tag, const std::string& name) {
  for (std::size_t index = 0; (index = tag.find(name + "=", index + 1)) != std::string_view::npos;) {
    if (std::isspace(static_cast<unsigned char>(tag[index - 1])) == 0) continue;
    const std::string_view value = tag.substr(std::min(tag.size(), index + name.size() + 2));
    return value.substr(0, value.find_first_of("\"'"));
  }
  return {};
}

// TiffData elements may assign planes to pages in any order.
void check_ome_page_order(std::string_view xml, const std::vector<TiffAxis>& axes) {
  for (const std::string_view tag : find_start_tags(xml, "TiffData")) {
    double plane = 0;
    for (const TiffAxis& axis : axes) {
      plane = plane * static_cast<double>(axis.size) +
              parse_integer(get_attribute(tag, fmt::format("First{}", axis.name))).value_or(0);
    }
    const int page = parse_integer(get_attribute(tag, "IFD")).value_or(0);
    require(page == plane,
            "the OME metadata stores plane {} in page {}, so the planes are reordered or in several files; "
            "save the image as one file in its DimensionOrder",
            plane, page);
  }
}

std::vector<TiffAxis> parse_ome_axes(std::string_view xml, Index samples_per_pixel) {
  const std::vector<std::string_view> images = find_start_tags(xml, "Pixels");
  if (images.empty()) return {};
  std::vector<TiffAxis> axes;
  for (const char name : get_attribute(images[0], "DimensionOrder")) {
    if (name == 'X' || name == 'Y') continue;
    const Index size = parse_integer(get_attribute(images[0], fmt::format("Size{}", name))).value_or(1);
    axes.insert(axes.begin(), {name, name == 'C' ? ceil_div(size, samples_per_pixel) : size});
  }
  // Further images of another size are a slide's label and overview, whose pages are skipped.
  const auto image_count = std::ranges::count_if(images, [&](std::string_view image) {
    return get_attribute(image, "SizeX") == get_attribute(images[0], "SizeX") &&
           get_attribute(image, "SizeY") == get_attribute(images[0], "SizeY");
  });
  require(image_count == 1, "the OME metadata lists {} images (series); save each as a separate file",
          image_count);
  const bool has_several_planes =
      std::ranges::any_of(axes, [](const TiffAxis& axis) { return axis.size > 1; });
  if (images.size() == 1 && has_several_planes) check_ome_page_order(xml, axes);
  return axes;
}

// tifffile records the shape of the array that it wrote, and its axes if they were given.
std::vector<TiffAxis> parse_tifffile_axes(std::string_view description, Index page_sample_count) {
  Json metadata;
  std::vector<Index> shape;
  try {
    metadata = parse_json(description);
    shape = get_json_field<std::vector<Index>>(metadata, "shape");
  } catch (const Error&) {
    return {};  // another program's description
  }
  const std::string names = metadata["axes"].is_string() ? metadata["axes"].get<std::string>() : "";
  const bool has_names = names.size() == shape.size();
  Index trailing_size = 1;
  for (; !shape.empty() && trailing_size < page_sample_count; shape.pop_back())
    trailing_size = compute_element_count(std::array{trailing_size, shape.back()});
  if (trailing_size != page_sample_count) return {};  // stale metadata from before a crop or resize
  std::vector<TiffAxis> axes;
  for (std::size_t i = 0; i < shape.size(); ++i) axes.push_back({has_names ? names[i] : 'Q', shape[i]});
  return axes;
}

}  // namespace

std::vector<TiffAxis> parse_tiff_axes(std::string_view description, Index samples_per_pixel,
                                      Index page_sample_count) {
  std::vector<TiffAxis> axes;
  if (description.starts_with("ImageJ=") || description.starts_with("SCIFIO=")) {
    axes = parse_imagej_axes(description);
  } else if (description.starts_with('{')) {
    axes = parse_tifffile_axes(description, page_sample_count);
  } else if (description.contains("OME")) {
    axes = parse_ome_axes(description, samples_per_pixel);
  }
  std::erase_if(axes, [](const TiffAxis& axis) { return axis.size <= 1; });
  return axes;
}

TiffPageOrder compute_page_order(const std::vector<TiffAxis>& axes, Index page_count) {
  if (axes.empty()) return {.slice_count = page_count};
  std::vector<std::string> descriptions;
  std::vector<Index> sizes;
  TiffPageOrder order{.are_channels_fastest = axes.back().name == 'C'};
  for (const TiffAxis& axis : axes) {
    descriptions.push_back(fmt::format("{} {}", axis.size,
                                       axis.name == 'C'   ? "channels"
                                       : axis.name == 'Z' ? "slices"
                                       : axis.name == 'T' ? "time points"
                                                          : "planes"));
    sizes.push_back(axis.size);
    (axis.name == 'C' ? order.channel_count : order.slice_count) = axis.size;
  }
  require(compute_element_count(sizes) == page_count,
          "the TIFF metadata declares {}, but the file has {} pages; save one complete image per file",
          fmt::join(descriptions, " x "), page_count);
  require(order.channel_count * order.slice_count == page_count,
          "the TIFF has {}, and only one axis of slices and one named axis of channels are supported; save "
          "each time point or channel as a separate file",
          fmt::join(descriptions, " x "));
  return order;
}

}  // namespace nnunet
