// A directory of preprocessed cases. Each has a properties file, and NAME.b2nd and NAME_seg.b2nd or the older
// NAME.npz.
#pragma once

#include "preprocess/properties.h"
#include "preprocess/sampling_store.h"

namespace nnunet {

// Returns a digest of all settings that affect the preprocessed cases.
std::string compute_settings_digest(const Plans& plans, const Configuration& configuration,
                                    const LabelScheme& labels);

// Identifies the inputs of a stored case. Both fields are empty if nnU-Net preprocessed the case, and
// `case_sha256` is empty if version 0.1.0 did.
struct CaseStamp {
  std::string settings_digest;  // from `compute_settings_digest`
  std::string case_sha256;

  bool operator==(const CaseStamp&) const = default;
};

class CaseStore {
 public:
  explicit CaseStore(fs::path directory) : directory_(std::move(directory)) {}

  // Throws if the directory is missing or its preprocessing did not finish.
  std::vector<std::string> list_case_names() const;

  fs::path get_properties_file(const std::string& name) const {
    return find_properties_file(directory_, name);
  }
  Shape read_shape(const std::string& name) const;

  // Read the whole case, or only `box` if it is given.
  Image read_image(const std::string& name, const std::optional<Box>& box = {}) const;
  Mask read_mask(const std::string& name, const std::optional<Box>& box = {}) const;

  const fs::path& get_directory() const { return directory_; }
  fs::path get_sampling_directory() const { return directory_ / kSamplingStoreName; }
  std::optional<SamplingStore> open_sampling_store() const;  // if the directory has one
  CaseStamp read_case_stamp(const std::string& name) const;

  // Throws if the first case's stamp has a digest other than `settings_digest`. An empty stamp is accepted.
  void check_settings(const std::string& settings_digest) const;

  // The directory is marked as unfinished between these two calls. `begin_update` also removes the sampling
  // store, and `finish_update` the cases that are not in `names`.
  void begin_update() const;
  void finish_update(std::span<const std::string> names) const;
  bool has_arrays(const std::string& name) const;

  // True if `finish_update` would change the directory.
  bool needs_finishing(std::span<const std::string> names) const;

  void write_case(const std::string& name, const Case& prepared_case, const ImageReader& reader,
                  const LabelScheme& labels, const CaseStamp& stamp) const;

 private:
  void remove_case(const std::string& name) const;
  fs::path directory_;
};

// Write and read the masks that a cascade's first stage predicts for the next stage, on that stage's grid.
void write_previous_stage_mask(const fs::path& directory, const std::string& name, const Mask& mask);
Mask read_previous_stage_mask(const fs::path& directory, const std::string& name, const Shape& shape,
                              const std::optional<Box>& box = {});

}  // namespace nnunet
