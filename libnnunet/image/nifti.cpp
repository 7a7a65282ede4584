// Reads and writes NIfTI-1 and NIfTI-2 files, and converts between their transforms and Grid.
#include <fmt/ranges.h>
#include <nifti1_io.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "base/text.h"
#include "formats/gzip.h"
#include "image/stored_image.h"

namespace nnunet {
namespace {

using Affine = std::array<double, 12>;  // row-major 3x4 matrix from (x, y, z, 1) to RAS

// The byte offsets and widths of the header fields in one NIfTI version.
struct NiftiLayout {
  int header_bytes, dim, datatype, pixdim, vox_offset, scaling, units, codes, quaternion, sform, magic;
  int integer_width, real_width, code_width, units_width;
};
constexpr NiftiLayout kNifti1Layout{348, 40, 70, 76, 108, 112, 123, 252, 256, 280, 344, 2, 4, 2, 1};
constexpr NiftiLayout kNifti2Layout{540, 16, 12, 104, 168, 176, 500, 344, 352, 400, 4, 8, 8, 4, 4};

constexpr std::array<std::pair<int, ElementType>, 10> kDatatypes{{{DT_UINT8, {'u', 1}},
                                                                  {DT_INT8, {'i', 1}},
                                                                  {DT_UINT16, {'u', 2}},
                                                                  {DT_INT16, {'i', 2}},
                                                                  {DT_UINT32, {'u', 4}},
                                                                  {DT_INT32, {'i', 4}},
                                                                  {DT_UINT64, {'u', 8}},
                                                                  {DT_INT64, {'i', 8}},
                                                                  {DT_FLOAT32, {'f', 4}},
                                                                  {DT_FLOAT64, {'f', 8}}}};

struct NiftiHeader {
  std::string bytes;
  NiftiLayout layout{};
  bool is_byte_swapped = false;

  explicit NiftiHeader(std::string file_prefix) : bytes(std::move(file_prefix)) {
    for (const NiftiLayout& candidate : {kNifti1Layout, kNifti2Layout}) {
      for (const bool should_swap : {false, true}) {
        layout = candidate;
        is_byte_swapped = should_swap;
        if (std::ssize(bytes) >= layout.header_bytes && read_integer(0, 4) == layout.header_bytes) return;
      }
    }
    fail("not a NIfTI image, or the header is truncated; expected a header of {} or {} bytes",
         kNifti1Layout.header_bytes, kNifti2Layout.header_bytes);
  }

  template <class T, std::size_t kCount>
  std::array<T, kCount> read_fields(int byte_offset, char kind, int width) const {
    std::array<T, kCount> values{};
    convert_elements<T>({kind, width, is_byte_swapped}, std::string_view(bytes).substr(byte_offset), values);
    return values;
  }
  Index read_integer(int byte_offset, int width) const {
    return read_fields<Index, 1>(byte_offset, 'i', width)[0];
  }
  template <std::size_t kCount>
  std::array<double, kCount> read_reals(int byte_offset) const {
    return read_fields<double, kCount>(byte_offset, 'f', layout.real_width);
  }

  bool is_paired() const { return bytes.compare(layout.magic, 2, "ni") == 0; }

  NiftiTransforms read_transforms() const {
    return {static_cast<int>(read_integer(layout.codes, layout.code_width)),
            static_cast<int>(read_integer(layout.codes + layout.code_width, layout.code_width)),
            static_cast<int>(read_integer(layout.units, layout.units_width)),
            read_reals<4>(layout.pixdim),
            read_reals<6>(layout.quaternion),
            read_reals<12>(layout.sform)};
  }
};

Affine compute_qform(const NiftiTransforms& transforms) {
  std::array<float, 6> q{};
  std::ranges::copy(transforms.quaternion, q.begin());
  const auto get_spacing = [&](int i) { return static_cast<float>(std::abs(transforms.pixdim[i])); };
  const mat44 matrix =
      nifti_quatern_to_mat44(q[0], q[1], q[2], q[3], q[4], q[5], get_spacing(1), get_spacing(2),
                             get_spacing(3), transforms.pixdim[0] < 0 ? -1 : 1);
  Affine affine{};
  for (int i = 0; i < 12; ++i) affine[i] = matrix.m[i / 4][i % 4];
  return affine;
}

double compute_column_norm(const Affine& affine, int column) {
  return std::hypot(affine[column], affine[4 + column], affine[8 + column]);
}

bool is_valid_affine(const Affine& affine) {
  return std::ranges::all_of(affine, [](double value) { return std::isfinite(value); }) &&
         compute_column_norm(affine, 0) > 0 && compute_column_norm(affine, 1) > 0 &&
         compute_column_norm(affine, 2) > 0;
}

void apply_transforms(StoredImage& image, const NiftiTransforms& transforms, NiftiConvention convention) {
  Grid& grid = image.grid;
  const int unit = convention == NiftiConvention::itk ? XYZT_TO_SPACE(transforms.units) : NIFTI_UNITS_MM;
  const double scale = unit == NIFTI_UNITS_METER ? 1e3 : unit == NIFTI_UNITS_MICRON ? 1e-3 : 1;
  for (int axis = 0; axis < 3; ++axis) {
    const double spacing = std::abs(transforms.pixdim[3 - axis]);
    grid.spacing[axis] = spacing == 0 ? 1 : spacing * scale;
  }
  grid.nifti_transforms = transforms;

  const Affine qform = compute_qform(transforms);
  const bool has_qform = transforms.qform_code > 0 && is_valid_affine(qform),
             has_sform = transforms.sform_code > 0 && is_valid_affine(transforms.sform);
  grid.has_position = has_qform || has_sform;
  if (!grid.has_position) return;
  const bool do_transforms_match =
      std::ranges::equal(qform, transforms.sform, [](double a, double b) { return std::abs(a - b) < 1e-2; });
  const bool use_sform =
      has_sform && (!has_qform || do_transforms_match || convention == NiftiConvention::nibabel ||
                    transforms.sform_code == NIFTI_XFORM_SCANNER_ANAT);
  const Affine& affine = use_sform ? transforms.sform : qform;
  if (has_qform && has_sform && !do_transforms_match) {
    image.add_warning(fmt::format("its qform {::.5g} and sform {::.5g} disagree; the {} is used", qform,
                                  transforms.sform, use_sform ? "sform" : "qform"));
  }

  Spacing column_norms{};
  for (int axis = 0; axis < 3; ++axis) column_norms[axis] = compute_column_norm(affine, 2 - axis) * scale;
  for (int i = 0; i < 3; ++i) {
    const double lps_scale = i < 2 ? -scale : scale;
    grid.origin[i] = lps_scale * affine[4 * i + 3];
    for (int axis = 0; axis < 3; ++axis)
      grid.directions[axis][i] = lps_scale * affine[4 * i + 2 - axis] / column_norms[axis];
  }
  if (!std::ranges::equal(column_norms, grid.spacing,
                          [](double a, double b) { return std::abs(a / b - 1) < 1e-2; })) {
    image.add_warning(fmt::format(
        "its pixdim {::.5g} and its transform's spacing {::.5g} (z, y, x) disagree; pixdim is used",
        grid.spacing, column_norms));
  }
}

StoredImage parse_nifti_header(const NiftiHeader& header, NiftiConvention convention) {
  const NiftiLayout& layout = header.layout;
  require(header.is_paired() || header.bytes.compare(layout.magic, 2, "n+") == 0,
          "Analyze images are not supported, as their left-right orientation is undefined; convert to NIfTI");
  auto dim = header.read_fields<Index, 8>(layout.dim, 'i', layout.integer_width);
  require(dim[0] >= 2 && dim[0] <= 7, "dim[0] is {}; expected 2 to 7 dimensions", dim[0]);
  std::fill(dim.begin() + dim[0] + 1, dim.end(), 1);
  require(std::ranges::min(dim) >= 1, "the image size is {}; expected at least 1 along each axis",
          fmt::join(std::span(dim).subspan(1, dim[0]), " x "));

  StoredImage image{.grid = {.shape = {dim[3], dim[2], dim[1]}, .dimension_count = dim[0] == 2 ? 2 : 3},
                    .channel_count = compute_element_count(std::span(dim).subspan(4))};
  const Index datatype = header.read_integer(layout.datatype, 2);
  if (datatype == DT_RGB24 || datatype == DT_RGBA32) {
    require(image.channel_count == 1, "a series of {} colour images is not supported; expected 1",
            image.channel_count);
    image.channel_count = datatype == DT_RGB24 ? 3 : 4;
    image.is_interleaved = image.is_color = true;
    image.type = {'u', 1};
  } else {
    const auto* type_entry = std::ranges::find(kDatatypes, datatype, &std::pair<int, ElementType>::first);
    require(type_entry != kDatatypes.end(), "unsupported datatype {}; expected real numbers",
            nifti_datatype_string(static_cast<int>(datatype)));
    image.type = {type_entry->second.kind, type_entry->second.size_bytes, header.is_byte_swapped};
  }
  if (const auto [slope, intercept] = header.read_reals<2>(layout.scaling);
      std::isfinite(slope) && slope != 0) {
    image.slope = slope;
    image.intercept = std::isfinite(intercept) ? intercept : 0;
  }
  const double offset = header.read_fields<double, 1>(
      layout.vox_offset, layout.header_bytes == kNifti1Layout.header_bytes ? 'f' : 'i', layout.real_width)[0];
  require(offset >= 0 && offset < 1e9, "vox_offset is {}; expected at least 0 and less than 1e9", offset);
  image.data_offset =
      std::max<Index>(static_cast<Index>(offset), header.is_paired() ? 0 : layout.header_bytes + 4);
  apply_transforms(image, header.read_transforms(), convention);
  return image;
}

NiftiTransforms make_nifti_transforms(const Grid& grid) {
  NiftiTransforms transforms{NIFTI_XFORM_SCANNER_ANAT, NIFTI_XFORM_SCANNER_ANAT, NIFTI_UNITS_MM};
  mat44 matrix{};
  for (int i = 0; i < 12; ++i) {
    const int row = i / 4, axis = 2 - i % 4;
    transforms.sform[i] =
        (row < 2 ? -1 : 1) * (axis < 0 ? grid.origin[row] : grid.directions[axis][row] * grid.spacing[axis]);
    matrix.m[row][i % 4] = static_cast<float>(transforms.sform[i]);
  }
  std::array<float, 7> q{};
  nifti_mat44_to_quatern(matrix, q.data(), &q[1], &q[2], &q[3], &q[4], &q[5], nullptr, nullptr, nullptr,
                         &q[6]);
  std::copy_n(q.begin(), 6, transforms.quaternion.begin());
  transforms.pixdim = {q[6], grid.spacing[2], grid.spacing[1], grid.spacing[0]};
  return transforms;
}

// NIfTI-2 is used only where NIfTI-1 cannot hold the shape, as fewer programs read it.
std::string encode_header(const Grid& grid, ElementType type) {
  const bool is_version_1 = std::ranges::max(grid.shape) <= INT16_MAX;
  const NiftiLayout& layout = is_version_1 ? kNifti1Layout : kNifti2Layout;
  std::string header(layout.header_bytes + 4, '\0');  // four trailing zero bytes mean no header extension
  const auto set_integers = [&](int offset, int width, std::initializer_list<Index> values) {
    for (const Index value : values)
      std::memcpy(&header[std::exchange(offset, offset + width)], &value, width);
  };
  const auto set_reals = [&](int offset, std::span<const double> values) {
    const std::vector<float> floats(values.begin(), values.end());
    std::ranges::copy(is_version_1 ? as_byte_view(floats) : as_byte_view(values), &header[offset]);
  };
  const NiftiTransforms transforms =
      grid.nifti_transforms ? *grid.nifti_transforms : make_nifti_transforms(grid);
  const int datatype = std::ranges::find(kDatatypes, type, &std::pair<int, ElementType>::second)->first;
  set_integers(0, 4, {layout.header_bytes});
  set_integers(layout.dim, layout.integer_width,
               {grid.dimension_count, grid.shape[2], grid.shape[1], grid.shape[0], 1, 1, 1, 1});
  set_integers(layout.datatype, 2, {datatype, 8 * type.size_bytes});
  set_integers(layout.units, layout.units_width, {transforms.units});
  set_integers(layout.codes, layout.code_width, {transforms.qform_code, transforms.sform_code});
  set_reals(layout.pixdim, std::vector<double>(8, 1));
  set_reals(layout.pixdim, transforms.pixdim);
  set_reals(layout.scaling, std::array{1.0, 0.0});
  set_reals(layout.quaternion, transforms.quaternion);
  set_reals(layout.sform, transforms.sform);
  if (is_version_1) {
    set_reals(layout.vox_offset, std::array{static_cast<double>(header.size())});
    return header.replace(layout.magic, 3, "n+1");
  }
  set_integers(layout.vox_offset, 8, {std::ssize(header)});
  return header.replace(layout.magic, 3, "n+2").replace(layout.magic + 4, 4, "\r\n\x1a\n");
}

}  // namespace

StoredImage read_nifti(const fs::path& file, ImageReadMode read_mode, NiftiConvention convention,
                       HashingReader& file_reader) {
  const NiftiHeader header(read_file_prefix(file, kNifti2Layout.header_bytes));
  StoredImage image = parse_nifti_header(header, convention);
  const fs::path data_file = list_image_files(file).back();
  require(header.is_paired() == (data_file != file), "{}",
          header.is_paired() ? "the .img file with the voxel data for this header is missing"
                             : "the header's magic declares a single-file NIfTI image; rename it to .nii");
  const Index expected_bytes = image.data_offset + image.get_value_count() * image.type.size_bytes;
  if (read_mode == ImageReadMode::header) return image;
  image.bytes = file_reader.read_file(data_file);
  constexpr Index kTrailingBytes = 1 << 16;  // some writers pad the end
  // For a paired file the extension decides, as uncompressed voxels can start with the gzip magic number.
  if (header.is_paired() ? data_file.extension() == ".gz" : is_gzip(as_string_view(image.bytes)))
    image.bytes = decompress_gzip(as_string_view(image.bytes), expected_bytes + kTrailingBytes);
  require(std::ssize(image.bytes) >= expected_bytes,
          "the file is truncated: found {} bytes; expected {}; copy it again", image.bytes.size(),
          expected_bytes);
  return image;
}

void write_nifti(const fs::path& file, const Grid& grid, ElementType type, std::string_view voxels) {
  const std::string header = encode_header(grid, type);
  Bytes bytes(header.size() + voxels.size());
  std::ranges::copy(voxels, std::ranges::copy(header, bytes.begin()).out);
  if (to_lower_case(file.extension().string()) == ".gz") bytes = compress_gzip(as_string_view(bytes));
  write_file(file, as_string_view(bytes));
}

}  // namespace nnunet
