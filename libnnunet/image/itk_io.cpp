// Wraps ITK's ImageIO classes, which write every format but NIfTI, and read NRRD, MetaImage, GIPL and BMP.
#include <itkBMPImageIO.h>
#include <itkGiplImageIO.h>
#include <itkMetaImageIO.h>
#include <itkNrrdImageIO.h>
#include <itkPNGImageIO.h>
#include <itkTIFFImageIO.h>
#include "base/text.h"

#include <mutex>

#include "base/error.h"
#include "formats/gzip.h"
#include "image/stored_image.h"

namespace nnunet {
namespace {

using ComponentType = itk::IOComponentEnum;

constexpr std::array<std::pair<ComponentType, ElementType>, 12> kComponentTypes{
    {{ComponentType::UCHAR, {'u', 1}},
     {ComponentType::CHAR, {'i', 1}},
     {ComponentType::USHORT, {'u', 2}},
     {ComponentType::SHORT, {'i', 2}},
     {ComponentType::UINT, {'u', 4}},
     {ComponentType::INT, {'i', 4}},
     {ComponentType::ULONG, {'u', 8}},
     {ComponentType::LONG, {'i', 8}},
     {ComponentType::ULONGLONG, {'u', 8}},
     {ComponentType::LONGLONG, {'i', 8}},
     {ComponentType::FLOAT, {'f', 4}},
     {ComponentType::DOUBLE, {'f', 8}}}};

itk::ImageIOBase::Pointer make_image_io(const std::string& extension) {
  if (extension == ".nrrd") return itk::NrrdImageIO::New();
  if (extension == ".mha") return itk::MetaImageIO::New();
  if (extension == ".gipl") return itk::GiplImageIO::New();
  if (extension == ".png") return itk::PNGImageIO::New();
  if (extension == ".bmp") return itk::BMPImageIO::New();
  return itk::TIFFImageIO::New();
}

// Calls `callback` with the ImageIO for `extension`. Rethrows ITK's exceptions as Error, without their
// "Class(address): " prefix.
template <class Callback>
void call_with_image_io(const std::string& extension, Callback callback) {
  // NrrdIO collects errors in a global list.
  static std::mutex nrrd_mutex;
  const auto lock = extension == ".nrrd" ? std::unique_lock(nrrd_mutex) : std::unique_lock<std::mutex>();
  try {
    callback(*make_image_io(extension));
  } catch (const itk::ExceptionObject& error) {
    const std::string_view message = error.GetDescription();
    const auto prefix_end = message.find("): ");
    fail("{}", prefix_end == std::string_view::npos ? message : message.substr(prefix_end + 3));
  }
}

void select_full_region(itk::ImageIOBase& io) {
  itk::ImageIORegion region(io.GetNumberOfDimensions());
  for (unsigned i = 0; i < io.GetNumberOfDimensions(); ++i) region.SetSize(i, io.GetDimensions(i));
  io.SetIORegion(region);
}

// ITK does not detect truncated GIPL and BMP files.
void check_file_size(const fs::path& file, const std::string& extension, Index voxel_bytes) {
  std::array<Index, 1> expected_bytes{extension == ".gipl" ? 256 + voxel_bytes : 0};
  if (extension == ".bmp")
    convert_elements<Index>({'u', 4}, read_file_prefix(file, 6).substr(2), expected_bytes);
  require(static_cast<Index>(fs::file_size(file)) >= expected_bytes[0],
          "the file is truncated: found {} bytes; expected {}; copy it again", fs::file_size(file),
          expected_bytes[0]);
}

// ITK reads NDims values into fixed-size arrays, so a large NDims would overflow them.
void check_metaimage_dimensions(const fs::path& file) {
  const std::string header = read_file_prefix(file, 1 << 16);
  for (auto key_offset = header.find("NDims"); key_offset != std::string::npos;
       key_offset = header.find("NDims", key_offset + 1)) {
    const std::string line = "\n" + header.substr(key_offset, header.find('\n', key_offset) - key_offset);
    const double dimension_count =
        std::strtod(std::string(find_header_value(line, "NDims")).c_str(), nullptr);
    require(dimension_count >= 1 && dimension_count <= 7, "NDims is {}; expected a value from 1 to 7",
            dimension_count);
  }
}

// ITK would use an ElementDataFile that contains % as a printf format, and would split a LIST line into
// fixed-size buffers.
void check_single_data_file(const MetaImage& header) {
  const std::string_view name = header.ElementDataFileName();
  require(!name.starts_with("LIST") && !name.contains('%'),
          "ElementDataFile {:?} is a list or a pattern of files; expected one file with no % in its name",
          name);
}

// Decompresses the voxels of a MetaImage, because ITK ignores decompression errors.
Bytes decompress_metaimage_voxels(const fs::path& file, const MetaImage& header, Index voxel_bytes,
                                  HashingReader& file_reader) {
  const std::string name = header.ElementDataFileName();
  const bool is_attached = to_lower_case(name) == "local";
  const fs::path data_file = is_attached ? file : file.parent_path() / name;
  require(fs::is_regular_file(data_file), "the ElementDataFile {} is missing", data_file.string());
  const Bytes bytes = file_reader.read_file(data_file);
  const std::size_t data_offset =
      is_attached ? as_string_view(bytes).find('\n', as_string_view(bytes).find("ElementDataFile")) + 1
                  : std::max(header.HeaderSize(), 0);
  Bytes voxels =
      decompress_stream(as_string_view(bytes).substr(std::min(data_offset, bytes.size())), voxel_bytes);
  require(std::ssize(voxels) == voxel_bytes, "the voxel data decompresses to {} bytes; expected {}",
          voxels.size(), voxel_bytes);
  return voxels;
}

Grid read_grid(const itk::ImageIOBase& io) {
  const unsigned dimension_count = std::min(3U, io.GetNumberOfDimensions());
  require(dimension_count >= 2, "the image has {} dimension; expected at least 2", dimension_count);
  Grid grid{.dimension_count = static_cast<int>(dimension_count)};
  for (unsigned i = 0; i < dimension_count; ++i) {
    grid.shape[2 - i] = static_cast<Index>(io.GetDimensions(i));
    grid.spacing[2 - i] = std::abs(io.GetSpacing(i));
    grid.origin[i] = io.GetOrigin(i);
    for (unsigned j = 0; j < dimension_count; ++j) {
      grid.directions[2 - i][j] = std::copysign(1.0, io.GetSpacing(i)) * io.GetDirection(i)[j];
    }
  }
  return grid;
}

}  // namespace

StoredImage read_with_itk(const fs::path& file, const std::string& extension, ImageReadMode read_mode,
                          HashingReader& file_reader) {
  StoredImage image;
  if (extension == ".mha") check_metaimage_dimensions(file);
  call_with_image_io(extension, [&](itk::ImageIOBase& io) {
    // For MetaImage and GIPL, CanReadFile rejects an upper-case extension.
    const bool has_upper_case_extension = (extension == ".mha" || extension == ".gipl") &&
                                          file.extension() != to_lower_case(file.extension().string());
    require(has_upper_case_extension || io.CanReadFile(file.c_str()), "not a valid {} file", extension);
    io.SetFileName(file);
    io.SetExpandRGBPalette(read_mode != ImageReadMode::mask);
    io.ReadImageInformation();
    const auto* type_entry = std::ranges::find(kComponentTypes, io.GetComponentType(),
                                               &std::pair<ComponentType, ElementType>::first);
    if (type_entry == kComponentTypes.end() || io.GetPixelType() == itk::IOPixelEnum::COMPLEX) {
      fail("unsupported pixel type {} with component type {}; expected real numbers",
           itk::ImageIOBase::GetPixelTypeAsString(io.GetPixelType()),
           itk::ImageIOBase::GetComponentTypeAsString(io.GetComponentType()));
    }
    image.type = type_entry->second;
    image.grid = read_grid(io);
    image.channel_count = io.GetNumberOfComponents();
    image.is_interleaved = image.channel_count > 1;
    image.is_color = image.is_interleaved && extension == ".bmp";
    for (unsigned i = 3; i < io.GetNumberOfDimensions(); ++i) {
      require(!image.is_interleaved || io.GetDimensions(i) == 1,
              "a series of vector images is not supported: axis {} has size {}; expected 1", i,
              io.GetDimensions(i));
      image.channel_count =
          compute_element_count(std::array{image.channel_count, static_cast<Index>(io.GetDimensions(i))});
    }
    const Index voxel_bytes = image.get_value_count() * image.type.size_bytes;
    if (read_mode == ImageReadMode::header) return;
    auto* meta_image_io = dynamic_cast<itk::MetaImageIO*>(&io);
    if (meta_image_io != nullptr) check_single_data_file(*meta_image_io->GetMetaImagePointer());
    if (meta_image_io != nullptr && meta_image_io->GetMetaImagePointer()->CompressedData()) {
      image.type.is_byte_swapped = meta_image_io->GetMetaImagePointer()->BinaryDataByteOrderMSB();
      image.bytes =
          decompress_metaimage_voxels(file, *meta_image_io->GetMetaImagePointer(), voxel_bytes, file_reader);
      return;
    }
    check_file_size(file, extension, voxel_bytes);
    image.bytes.assign(voxel_bytes, 0);
    select_full_region(io);
    io.Read(image.bytes.data());
  });
  return image;
}

void write_with_itk(const fs::path& file, const std::string& extension, const Grid& grid, ElementType type,
                    std::string_view voxels, int component_count) {
  call_with_image_io(extension, [&](itk::ImageIOBase& io) {
    io.SetNumberOfDimensions(grid.dimension_count);
    for (int i = 0; i < grid.dimension_count; ++i) {
      io.SetDimensions(i, grid.shape[2 - i]);
      io.SetSpacing(i, grid.spacing[2 - i]);
      io.SetOrigin(i, grid.origin[i]);
      io.SetDirection(i, std::vector(grid.directions[2 - i].begin(),
                                     grid.directions[2 - i].begin() + grid.dimension_count));
    }
    io.SetPixelType(component_count == 3 ? itk::IOPixelEnum::RGB : itk::IOPixelEnum::SCALAR);
    io.SetNumberOfComponents(component_count);
    io.SetComponentType(
        std::ranges::find(kComponentTypes, type, &std::pair<ComponentType, ElementType>::second)->first);
    io.SetUseCompression(true);
    io.SetFileName(file);
    select_full_region(io);
    io.Write(voxels.data());
  });
}

}  // namespace nnunet
