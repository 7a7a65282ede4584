// Reading scans and masks, and writing masks on the grid of their scan.
#pragma once

#include "image/extensions.h"
#include "image/grid.h"
#include "runtime/context.h"

namespace nnunet {

// The settings of one of nnU-Net's reader classes, which differ in the spacing and axis order they return.
struct ImageReader {
  std::string name = "SimpleITKIO";
  std::string orientation;        // if not empty, scans are flipped and permuted to this orientation
  bool trust_arrays = false;      // combine files of equal shape even if their headers' geometries differ
  bool use_unit_spacing = false;  // ignore the file's spacing, for a model trained with NaturalImage2DIO

  static ImageReader from_name(const std::string& name);
  static ImageReader from_extension(const std::string& extension);
  bool is_nibabel() const { return name.starts_with("Nibabel"); }
  bool is_itk() const { return name.starts_with("SimpleITK"); }
};

// The reader that nnU-Net needs for images with `extension` and a `dimension_count` of 2 or 3.
ImageReader select_reader(const std::string& extension, int dimension_count);

// A file's grid, and the axis order in which a reader presents its voxels.
struct ImageGeometry {
  Grid stored_grid;
  AxisOrder axis_order;
  Index channel_count = 1;
  bool use_unit_spacing = false;

  Grid get_grid() const { return reorder_axes(stored_grid, axis_order); }

  // The spacing as nnU-Net defines it. For a 2D image, the z spacing is 999 times the larger in-plane
  // spacing, which prevents resampling along z.
  Spacing get_spacing() const;
};

// How one channel, read from PET DICOM with a Units attribute, converts to body-weight SUV.
struct SuvConversion {
  Index channel_index = 0;
  std::string units;  // the value of Units (0054,1001), such as "BQML"
  int slice_axis = 0;
  std::vector<double> slice_factors;  // one per index along `slice_axis`; empty if there is an `error`
  std::string error;                  // why the header does not allow the conversion
};

struct Scan {
  ImageGeometry geometry;
  Image image;
  std::string content_hash;  // hash_image_files() of the scan's files; empty for an in-memory image
  std::vector<SuvConversion> suv_conversions;
};

// A class or region of dataset.json, with its label values in mask files.
struct NamedLabel {
  std::string name;
  std::vector<int> values;
};

// The SHA-256 of an image in a single file; otherwise a combination of the hashes of all files that determine
// the voxels and the grid. File names and timestamps have no effect. Nothing is decoded.
std::string hash_image_files(std::span<const fs::path> images);

ImageGeometry read_image_geometry(const ImageReader& reader, const fs::path& file);

// Stacks `files` as channels on the grid of the first. Alpha channels are dropped and identical RGB channels
// merged as needed to reach `channel_count` (0 keeps all stored channels). NaN and infinity become 0.
Scan read_scan(const Context& context, const ImageReader& reader, std::span<const fs::path> files,
               Index channel_count);

// The equivalents of read_image_geometry and read_scan for an in-memory image, in the axis order of `grid`.
ImageGeometry make_image_geometry(const ImageReader& reader, const Grid& grid, Index channel_count);
Scan make_scan(const Context& context, const ImageGeometry& geometry, Image image);

// Reads a mask in the axis order of `target`, whose grid it must match. A 3D Slicer segment that has the name
// of one of `named_labels` gets that label's value.
Mask read_mask(const ImageReader& reader, const fs::path& file, const ImageGeometry& target,
               std::string* content_hash = nullptr, std::span<const NamedLabel> named_labels = {});

// True if the stored values of `file` are its labels, so that a copy of it is a valid mask for any program.
// False for layers, colours and named segments. Reads only the header.
bool is_plain_label_map(const ImageReader& reader, const fs::path& file);

// Throws if `file` cannot be written with `grid` and label values up to `max_label`.
void check_writable(const fs::path& file, const Grid& grid, int max_label = 0);

// The files that write_mask and write_image create: `file`, and the spacing sidecar of a 3D TIFF.
std::vector<fs::path> list_written_files(const fs::path& file, const Grid& grid);

// `mask` and `image` are in the reader's axis order. The extension of `file` selects the format.
void write_mask(const fs::path& file, Mask mask, const ImageGeometry& geometry);
void write_image(const fs::path& file, Image image, const ImageGeometry& geometry);

// `pixels` is interleaved 8-bit RGB in row-major order.
void write_png(const fs::path& file, Index height, Index width, std::string_view pixels);

// Writes channel i of a file to files[i] with unchanged values.
void split_channels(const fs::path& file, std::span<const fs::path> files);

}  // namespace nnunet
