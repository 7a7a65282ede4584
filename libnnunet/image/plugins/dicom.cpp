// The DICOM plug-in's entry points. No message quotes an attribute that could name a patient.
#include "image/plugins/dicom_series.h"
#include "platform/plugin.h"
#include "runtime/parallel.h"

namespace nnunet {
namespace {

std::optional<SuvConversion> find_suv_conversion(std::span<const DicomSlice> slices) {
  if (!slices[0].pet_attributes) return std::nullopt;
  std::vector<PetAttributes> attributes;
  for (const DicomSlice& slice : slices)
    attributes.push_back(slice.pet_attributes ? *slice.pet_attributes : PetAttributes());
  return compute_suv_conversion(attributes);
}

StoredImage read_series(std::span<const fs::path> files, ImageReadMode read_mode,
                        HashingReader& file_reader) {
  const DicomSeries series = stack_slices(files);
  StoredImage image{.grid = series.grid, .warnings = describe_skipped_files(series.skipped_files)};
  if (read_mode == ImageReadMode::header) return image;
  if (!series.slices[0].has_pixel_spacing)
    image.add_warning("no attribute gives the pixel spacing, so 1 is assumed");
  image.suv_conversion = find_suv_conversion(series.slices);
  image.bytes.resize(4 * image.get_value_count());
  std::map<fs::path, std::vector<Index>> slices_by_file;
  for (Index z = 0; z < std::ssize(series.slices); ++z) slices_by_file[series.slices[z].file].push_back(z);
  const std::vector<std::pair<fs::path, std::vector<Index>>> file_slices(slices_by_file.begin(),
                                                                         slices_by_file.end());
  const Index slice_voxel_count = series.grid.shape[1] * series.grid.shape[2];
  auto* const voxels = reinterpret_cast<float*>(image.bytes.data());
  parallel_for(std::ssize(file_slices), [&](Index i) {
    with_error_context(file_slices[i].first.filename().string(), [&] {
      const auto& [file, slice_indices] = file_slices[i];
      const DicomPixels pixels(file_reader.read_file(file), series.slices[slice_indices[0]]);
      for (const Index z : slice_indices)
        pixels.read_frame(series.slices[z], std::span(voxels + z * slice_voxel_count, slice_voxel_count));
    });
  });
  return image;
}

}  // namespace

NNUNET_PLUGIN(dicom, DicomPluginApi) = {read_series, find_standalone_images, check_seg_source, write_seg};

}  // namespace nnunet
