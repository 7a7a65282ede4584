// The parsed content of a plans file: how a dataset is preprocessed, and which networks are trained on it.
#pragma once

#include "dataset/intensity.h"
#include "image/io.h"
#include "image/resample.h"
#include "planning/architecture.h"

namespace nnunet {

enum class NormalizationScheme : std::uint8_t { z_score, ct, none, rescale_to_01, rgb_to_01 };

NormalizationScheme get_channel_normalization(const std::string& channel_name);
std::string get_normalization_name(NormalizationScheme scheme);

// The configurations that a planner can generate.
inline const std::vector<std::string> kStandardConfigurations{"2d", "3d_fullres", "3d_lowres",
                                                              "3d_cascade_fullres"};

// One configuration of the plans, with "inherits_from" resolved.
struct Configuration {
  std::string name;
  std::string data_identifier;
  Index batch_size = 2;
  Shape patch_size{};
  Spacing spacing{};  // for 2D, z is 0, because each case keeps its z spacing
  std::array<double, 3> median_shape{};
  std::vector<NormalizationScheme> normalization_schemes;
  std::vector<bool> use_mask_for_norm;
  ResamplingRule image_resampling, label_resampling, logit_resampling;
  Architecture architecture;
  bool batch_dice = false;
  // As in nnU-Net v1: images are normalised after resampling, prediction averages probabilities instead of
  // logits, and postprocessing connects voxels only by their faces.
  bool follows_v1 = false;
  std::string previous_stage;
  std::vector<std::string> next_stages;
  std::string preprocessing_settings;  // serialised settings that affect the preprocessed cases

  int get_dimension_count() const { return architecture.dimension_count; }
  Spacing get_target_spacing(const Spacing& case_spacing) const;
  Shape compute_target_shape(const Shape& case_shape, const Spacing& case_spacing) const;
};

class Plans {
 public:
  Json json;
  std::string dataset_name;
  std::string name;
  ImageReader reader;
  AxisOrder transpose;
  std::vector<IntensityStatistics> intensities;

  Plans(Json plans, std::string source);
  static Plans read(const fs::path& file);

  // Reads NAME.json from a preprocessed dataset's `directory`. If `name_or_file` is an overlay preset or a
  // YAML file, applies that overlay to its base plans in `directory` instead.
  static Plans find(const fs::path& directory, const std::string& name_or_file);

  std::vector<std::string> get_configuration_names() const;
  bool has_configuration(const std::string& configuration_name) const;
  // If `architecture` is set, the configuration's own is ignored.
  Configuration get_configuration(const std::string& configuration_name,
                                  const std::optional<Architecture>& architecture = {}) const;

 private:
  Json resolve_inheritance(const std::string& configuration_name, int depth) const;
  std::string source_;
};

}  // namespace nnunet
