#include "inference/case_outputs.h"

#include "base/text.h"
#include "evaluate/overlap.h"
#include "evaluate/result_files.h"
#include "formats/csv.h"
#include "formats/npz.h"
#include "image/dicom.h"

namespace nnunet {
namespace {

bool is_dicom_seg_name(const fs::path& file) { return to_lower_case(file.extension().string()) == ".dcm"; }

}  // namespace

bool is_mask_file_name(const fs::path& file) {
  return is_dicom_seg_name(file) || !get_image_extension(file.filename().string()).empty();
}

CaseOutputs::CaseOutputs(const std::string& mask_name, const CaseFiles& input, const LabelScheme& labels,
                         const OutputOptions& options)
    : input_(input), labels_(labels), options_(options) {
  if (is_dicom_seg_name(mask_name)) {
    stem_ = fs::path(mask_name).stem();
    seg_name_ = mask_name;
  } else {
    stem_ = strip_image_extension(mask_name);
    mask_name_ = mask_name;
    if (options.save_dicom_seg) seg_name_ = stem_ + ".dcm";
  }
}

std::vector<std::string> CaseOutputs::list_files(const ImageGeometry& geometry) const {
  std::vector<std::string> files;
  if (!mask_name_.empty()) files = list_mask_files(mask_name_, geometry.stored_grid);
  if (!seg_name_.empty()) files.push_back(seg_name_);
  if (options_.save_probabilities) files.insert(files.end(), {stem_ + ".npz", stem_ + ".pkl"});
  for (int channel = 0; options_.save_probability_images && channel < labels_.get_output_channel_count();
       ++channel)
    files.push_back(get_probability_image_name(channel));
  return files;
}

void CaseOutputs::validate_formats(const ImageGeometry& geometry) const {
  if (!mask_name_.empty())
    check_writable(mask_name_, geometry.stored_grid, labels_.declared_values[labels_.label_count - 1]);
  if (options_.save_probability_images) check_writable(get_probability_image_name(0), geometry.stored_grid);
  require(seg_name_.empty() || is_dicom(input_.image_files[0]),
          "the DICOM SEG output {} needs a DICOM series as input, but the input is not DICOM", seg_name_);
  if (!seg_name_.empty()) check_dicom_seg_source(input_.image_files[0]);
}

fs::path CaseOutputs::create_staging_directory(const fs::path& output_directory) {
  staging_directory_ = std::make_unique<ScratchDirectory>(output_directory);
  return options_.save_probabilities || options_.save_probability_images
             ? get_staging_path() / (stem_ + ".npz")
             : "";
}

void CaseOutputs::stage_files(Mask mask, const ImageGeometry& geometry) const {
  if (options_.save_probability_images) write_probability_images(geometry);
  if (options_.save_probability_images && !options_.save_probabilities) {
    for (const char* extension : {".npz", ".pkl"}) fs::remove(get_staging_path() / (stem_ + extension));
  }
  if (!seg_name_.empty()) {
    std::vector<DicomSegment> segments;
    for (const Target& target : labels_.get_declared_targets())
      segments.push_back({target.name, target.labels});
    write_dicom_seg(get_staging_path() / seg_name_, mask, geometry, input_.image_files[0], segments);
  }
  if (!mask_name_.empty()) write_mask(get_staging_path() / mask_name_, std::move(mask), geometry);
}

// Uses the label value or region number, because label names come from dataset.json and may be unsafe in a
// path.
std::string CaseOutputs::get_probability_image_name(int channel) const {
  const std::string extension = get_image_extension(mask_name_);
  return fmt::format(
      "{}_probabilities/{}_{}{}", stem_, labels_.has_regions() ? "region" : "label",
      labels_.has_regions() ? channel + 1 : labels_.declared_values[channel],
      extension.empty() || is_raster_extension(extension) || extension == ".gipl" ? ".nii.gz" : extension);
}

void CaseOutputs::write_probability_images(const ImageGeometry& geometry) const {
  NpzReader reader(get_staging_path() / (stem_ + ".npz"), "probabilities");
  for (int channel = 0; channel < labels_.get_output_channel_count(); ++channel) {
    Image image(1, geometry.get_grid().shape);
    reader.read(channel * image.get_voxel_count(), image.values);
    write_image(get_staging_path() / get_probability_image_name(channel), std::move(image), geometry);
  }
}

std::string CaseOutputs::format_volume_rows(const Mask& mask, const ImageGeometry& geometry) const {
  std::string rows;
  const Spacing& spacing = geometry.stored_grid.spacing;
  const double voxel_volume_ml =
      geometry.stored_grid.dimension_count == 3 ? spacing[0] * spacing[1] * spacing[2] / 1000 : NAN;
  const std::vector<Target> targets = labels_.get_declared_targets();
  const std::vector<OverlapCounts> counts = count_overlap(mask.values, mask.values, targets, std::nullopt);
  for (std::size_t i = 0; i < targets.size(); ++i) {
    const Index target_voxel_count = counts[i].true_positive_count;
    rows += fmt::format(
        "{},{},{}{}", format_text_cell(input_.name), format_text_cell(targets[i].name), target_voxel_count,
        format_number_cells(std::array{static_cast<double>(target_voxel_count) * voxel_volume_ml}));
  }
  return rows;
}

}  // namespace nnunet
