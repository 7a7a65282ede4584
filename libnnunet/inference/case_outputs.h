// The files that prediction writes for one case.
#pragma once

#include "dataset/cases.h"
#include "outputs/output_directory.h"

namespace nnunet {

struct OutputOptions {
  bool save_probabilities = false;       // MASK.npz
  bool save_probability_images = false;  // MASK_probabilities/, with an image for each class
  bool save_dicom_seg = false;           // MASK.dcm
  bool save_volumes = false;             // volumes.csv, one table for all cases
};

// True if `file` has an image extension, or .dcm, which requests a DICOM SEG instead of a mask image.
bool is_mask_file_name(const fs::path& file);

// File names are relative to the output directory. The files are staged, and then committed together.
class CaseOutputs {
 public:
  CaseOutputs(const std::string& mask_name, const CaseFiles& input, const LabelScheme& labels,
              const OutputOptions& options);

  // The mask's name without its extension, which is the case's item in the output record.
  const std::string& get_stem() const { return stem_; }
  const std::string& get_main_file() const { return mask_name_.empty() ? seg_name_ : mask_name_; }
  std::vector<std::string> list_files(const ImageGeometry& geometry) const;

  // Throws if the requested output formats cannot represent a scan with this geometry.
  void validate_formats(const ImageGeometry& geometry) const;

  // Creates the staging directory. Returns the path of the .npz file for the predictor to write, or an empty
  // path if no probabilities are requested.
  fs::path create_staging_directory(const fs::path& output_directory);
  void stage_files(Mask mask, const ImageGeometry& geometry) const;
  const fs::path& get_staging_path() const { return staging_directory_->get_path(); }
  void remove_staging_directory() { staging_directory_.reset(); }

  // The case's lines of volumes.csv.
  std::string format_volume_rows(const Mask& mask, const ImageGeometry& geometry) const;

 private:
  std::string get_probability_image_name(int channel) const;
  void write_probability_images(const ImageGeometry& geometry) const;

  const CaseFiles& input_;
  const LabelScheme& labels_;
  const OutputOptions& options_;
  std::string stem_;
  std::string mask_name_, seg_name_;  // either may be empty
  std::unique_ptr<ScratchDirectory> staging_directory_;
};

}  // namespace nnunet
