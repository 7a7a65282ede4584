// Assembles the pages of a TIFF into slices and channels.
#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "image/stored_image.h"
#include "image/tiff_axes.h"
#include "image/tiff_decoder.h"

namespace nnunet {
namespace {

// tifffile labels the first axis of a 3D array as channels in ImageJ and OME files unless the caller
// specifies the axes. A sole channel axis longer than this is therefore read as slices, unless the reader is
// NaturalImage2DIO and there is no spacing sidecar.
constexpr Index kMaxUnambiguousChannels = 8;

struct PageInventory {
  TiffPage first_page{};
  Index page_count = 0;     // pages with the size and type of `first_page`
  Index skipped_count = 0;  // pyramid levels, and a slide's label and overview images
  bool is_tiled = false;
};

bool is_pyramid_level(const TiffPage& page, const TiffPage& first_page) {
  // Compares the aspect ratios, allowing each dimension to be rounded up or down.
  return page.height < first_page.height && page.width < first_page.width &&
         std::abs(static_cast<double>(page.height) * static_cast<double>(first_page.width) -
                  static_cast<double>(page.width) * static_cast<double>(first_page.height)) <=
             static_cast<double>(first_page.height + first_page.width);
}

void add_page(PageInventory& pages, const TiffPage& page) {
  const TiffPage& first_page = pages.first_page;
  if (page == first_page && pages.skipped_count == 0) {
    ++pages.page_count;
    return;
  }
  const bool is_slide_attachment = pages.is_tiled && pages.page_count == 1 &&
                                   page.height != first_page.height && page.width < first_page.width;
  require(is_pyramid_level(page, first_page) || is_slide_attachment,
          "page {} differs from the first in size or type ({} x {} x {} samples of {} bits; the first has "
          "{} x {} x {} of {} bits), so the pages cannot be stacked",
          pages.page_count + 1, page.height, page.width, page.samples_per_pixel, page.bits_per_sample,
          first_page.height, first_page.width, first_page.samples_per_pixel, first_page.bits_per_sample);
  ++pages.skipped_count;
}

// Returns the spacing in millimetres. 72 and 96 dpi give 1, as image editors write these screen resolutions
// by default.
double read_spacing(const TiffDecoder& decoder, std::uint32_t resolution_tag) {
  const double resolution = decoder.get_tag<float>(resolution_tag);
  const int unit = decoder.get_tag(TIFFTAG_RESOLUTIONUNIT);
  if (resolution <= 0 || unit == RESUNIT_NONE) return 1;
  const double spacing = (unit == RESUNIT_INCH ? 25.4 : 10) / resolution, dots_per_inch = 25.4 / spacing;
  return std::abs(dots_per_inch - 72) < 0.02 || std::abs(dots_per_inch - 96) < 0.02 ? 1 : spacing;
}

}  // namespace

StoredImage read_tiff(const ImageReader& reader, const fs::path& file, ImageReadMode read_mode,
                      HashingReader& file_reader) {
  const Bytes bytes = read_mode == ImageReadMode::header ? Bytes() : file_reader.read_file(file);
  TiffDecoder decoder = read_mode == ImageReadMode::header ? TiffDecoder(file) : TiffDecoder(bytes);
  StoredImage image;
  PageInventory pages;
  std::string description;
  std::optional<std::uint64_t> raw_data_offset;
  decoder.for_each_page([&](const TiffPage& page) {
    if (pages.page_count > 0) return add_page(pages, page);
    pages = {.first_page = page, .page_count = 1, .is_tiled = decoder.is_tiled()};
    const auto depth = decoder.get_tag<std::uint32_t>(TIFFTAG_IMAGEDEPTH);
    require(depth <= 1, "volumetric pages (ImageDepth {}) are not supported; save one page per slice", depth);
    description = decoder.get_description();
    image.grid.spacing = {1, read_spacing(decoder, TIFFTAG_YRESOLUTION),
                          read_spacing(decoder, TIFFTAG_XRESOLUTION)};
    // Other extra samples are channels, and must not be dropped as alpha.
    image.is_color = page.samples_per_pixel == 3 ||
                     ((page.samples_per_pixel == 2 || page.samples_per_pixel == 4) && decoder.has_alpha()) ||
                     (page.samples_per_pixel == 4 && decoder.get_tag(TIFFTAG_PHOTOMETRIC) == PHOTOMETRIC_RGB);
    if (decoder.get_tag(TIFFTAG_COMPRESSION) == COMPRESSION_NONE && !decoder.is_tiled() &&
        page.bits_per_sample == 8 * page.get_element_type().size_bytes &&
        (page.samples_per_pixel == 1 || decoder.get_tag(TIFFTAG_PLANARCONFIG) == PLANARCONFIG_CONTIG))
      raw_data_offset = decoder.get_data_offset();
  });
  require(pages.page_count > 0, "the TIFF has only thumbnails or masks; expected a full-resolution page");
  require(pages.skipped_count % pages.page_count == 0,
          "page {} differs from the first in size or type, so the pages cannot be stacked",
          pages.page_count + 1);
  if (pages.skipped_count > 0)
    image.add_warning(fmt::format("{} pages of lower resolution are skipped", pages.skipped_count));

  const TiffPage& page = pages.first_page;
  image.type = page.get_element_type();
  const Index page_sample_count =
      compute_element_count(std::array{page.height, page.width, page.samples_per_pixel});
  const Index page_bytes = page_sample_count * image.type.size_bytes;
  std::vector<TiffAxis> axes = parse_tiff_axes(description, page.samples_per_pixel, page_sample_count);
  // ImageJ writes a stack of over 4 GiB as one page, followed by the samples of the others. A single page
  // without those samples was extracted from a stack, and has kept its description.
  bool is_contiguous_stack = false;
  if (pages.page_count == 1 && !axes.empty()) {
    Index declared_count = 1;
    for (const TiffAxis& axis : axes)
      declared_count = compute_element_count(std::array{declared_count, axis.size});
    const std::uint64_t file_size = read_mode == ImageReadMode::header ? fs::file_size(file) : bytes.size();
    const std::uint64_t data_bytes = file_size - std::min(raw_data_offset.value_or(file_size), file_size);
    const Index stored_count = static_cast<Index>(data_bytes) / std::max<Index>(page_bytes, 1);
    // Metadata after the samples of a small page can be longer than they are.
    is_contiguous_stack = stored_count >= declared_count || (stored_count > 1 && data_bytes > (1U << 20));
    if (is_contiguous_stack) {
      pages.page_count = std::min(stored_count, declared_count);
    } else {
      axes.clear();
    }
  } else if (axes.size() == 1 && axes[0].name != 'C' && axes[0].size > pages.page_count) {
    image.add_warning(
        fmt::format("the metadata declares {} slices, and the file has {}", axes[0].size, pages.page_count));
    axes.clear();
  }
  if (axes.size() == 1 && axes[0].name == 'C' && axes[0].size > kMaxUnambiguousChannels &&
      (reader.name != "NaturalImage2DIO" || !find_spacing_sidecar(file).empty())) {
    axes[0].name = 'Z';
    image.add_warning(
        fmt::format("the {} pages are labelled as channels, and are read as slices", axes[0].size));
  }
  const TiffPageOrder order = compute_page_order(axes, pages.page_count);
  require(
      order.channel_count == 1 || page.samples_per_pixel == 1,
      "{} channels with {} samples per pixel each are not supported; save each channel as a separate file",
      order.channel_count, page.samples_per_pixel);
  image.grid.shape = {order.slice_count, page.height, page.width};
  image.grid.dimension_count = order.slice_count > 1 ? 3 : 2;
  image.channel_count = order.channel_count * page.samples_per_pixel;
  image.is_interleaved = page.samples_per_pixel > 1;
  if (read_mode == ImageReadMode::header) return image;

  image.bytes.assign(image.get_value_count() * image.type.size_bytes, 0);
  const auto get_plane = [&](Index index) {
    return image.bytes.data() + order.get_plane_index(index) * page_bytes;
  };
  if (is_contiguous_stack) {
    image.type.is_byte_swapped = decoder.is_byte_swapped();
    for (Index index = 0; index < pages.page_count; ++index)
      as_string_view(bytes).copy(get_plane(index), page_bytes, *raw_data_offset + index * page_bytes);
    return image;
  }
  Index index = 0;
  decoder.for_each_page([&](const TiffPage&) {
    if (index < pages.page_count) decoder.read_page(page, get_plane(index++));
  });
  return image;
}

}  // namespace nnunet
