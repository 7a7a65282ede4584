// Finds the image and label files of each case, for training and for prediction.
#pragma once

#include "dataset/description.h"

namespace nnunet {

struct CaseFiles {
  std::string name;
  std::vector<fs::path> image_files;
  fs::path label_file;  // empty when predicting
};

// A case that cannot be read, such as one in an unsupported format or with a missing channel.
struct CaseFailure {
  std::string name;
  std::string message;  // names the files, but not the case
};

struct PredictionInputs {
  std::vector<CaseFiles> cases;  // sorted by name; never empty
  std::vector<CaseFailure> failures;
  bool is_single_scan = false;  // `input` is one image or DICOM series, not a directory of cases
};

// Returns the cases in `input`, for a model with `channel_count` channels and 2 or 3 `dimensions`. Logs the
// files that belong to no case and to no failure. Throws if there is no case.
PredictionInputs find_prediction_inputs(const Context& context, const fs::path& input, Index channel_count,
                                        int dimension_count);

// Throws if the model has 3 `dimensions` and the scan is a single slice. `image` is the scan's path, if any.
void check_scan_dimensions(const ImageGeometry& image_geometry, int dimension_count,
                           const fs::path& image = {});

// Groups the images in `directory` into cases: NAME_0000.nii.gz, NAME_0001.nii.gz and so on, in any image
// format. NAME.nii.gz is a case in a single file. A subdirectory with a DICOM series counts as one file.
std::vector<CaseFiles> find_cases(const fs::path& directory, Index channel_count);

// True if `directory` contains DICOM files, which are then the slices of one scan. Throws if it also contains
// other images.
bool is_dicom_series(const fs::path& directory);

// Makes a case from one image file or DICOM series directory.
CaseFiles make_single_case(const fs::path& image);

// Returns the last component of the normalised absolute `path`, so "scans/" and "." also give a name.
std::string get_path_basename(const fs::path& path);

// Returns the labelled cases of the raw dataset in `directory`: those under the "dataset" key of
// dataset.json, or else those in imagesTr and labelsTr. Files that belong to no case are logged if `context`
// is not null.
std::vector<CaseFiles> find_training_cases(const fs::path& directory, const DatasetDescription& description,
                                           const Context* context = nullptr);

// Returns the mask files in `directory`, keyed by case name.
std::map<std::string, fs::path> find_masks(const fs::path& directory);

std::string strip_image_extension(const std::string& file_name);
std::vector<std::string> get_case_names(std::span<const CaseFiles> cases);

// Returns all files of the case's labels and images, including detached data files.
std::vector<fs::path> list_case_files(const CaseFiles& files);

}  // namespace nnunet
