#include "preprocess/prepare.h"

#include "image/crop.h"
#include "preprocess/normalize.h"

namespace nnunet {

Case crop_case(Scan scan, Mask mask, const AxisOrder& transpose) {
  // Crop before transposing, so that fewer voxels are transposed.
  const Box box = compute_nonzero_box(scan.image);
  Case cropped_case{
      reorder_axes(crop_volume(std::move(scan.image), box), transpose),
      {},
      {scan.geometry, transpose, {transpose.permute_values(box.begin), transpose.permute_values(box.end)}}};
  if (!mask.empty()) {
    cropped_case.mask = reorder_axes(crop_volume(std::move(mask), box), transpose);
    mark_outside_voxels(cropped_case.image, cropped_case.mask);
  }
  return cropped_case;
}

Case prepare_case(Case cropped_case, const Plans& plans, const Configuration& configuration) {
  Image& image = cropped_case.image;
  require(std::ssize(configuration.normalization_schemes) == image.channel_count,
          "the image has {} channels; the plans expect {}", image.channel_count,
          configuration.normalization_schemes.size());
  Mask nonzero_mask;
  if (cropped_case.mask.empty() && std::ranges::contains(configuration.use_mask_for_norm, true)) {
    nonzero_mask = Mask(1, image.shape, 0);
    mark_outside_voxels(image, nonzero_mask);
  }
  const auto normalize_image = [&] {
    const Mask& mask = cropped_case.mask.empty() ? nonzero_mask : cropped_case.mask;
    for (Index c = 0; c < image.channel_count; ++c) {
      const std::span values = image.get_channel(c);
      const auto labels = configuration.use_mask_for_norm[c] ? mask.get_channel(0) : std::span<const Label>();
      normalize_channel(values, configuration.normalization_schemes[c], plans.intensities[c], labels);
      // Resampling has spread raw intensities to the voxels outside the mask.
      for (std::size_t i = 0; i < labels.size() && configuration.follows_v1; ++i)
        values[i] = labels[i] == kOutsideLabel ? 0 : values[i];
    }
    nonzero_mask = {};
  };
  if (!configuration.follows_v1) normalize_image();

  const Shape source_shape = image.shape;
  const Spacing spacing = cropped_case.geometry.get_spacing();
  const auto make_resampling = [&](const ResamplingRule& rule) {
    return Resampling(rule, source_shape, configuration.compute_target_shape(source_shape, spacing), spacing,
                      configuration.get_target_spacing(spacing));
  };
  image = resample_volume(std::move(image), make_resampling(configuration.image_resampling));
  for (Mask* mask : {&cropped_case.mask, &nonzero_mask}) {
    if (!mask->empty())
      *mask = resample_volume(std::move(*mask), make_resampling(configuration.label_resampling));
  }
  if (configuration.follows_v1) normalize_image();
  return cropped_case;
}

void write_one_hot(const Mask& mask, int label_count, float* output) {
  for (int label = 1; label <= label_count; ++label) {
    output = std::ranges::transform(mask.values, output, [&](Label voxel_label) {
               return voxel_label == label ? 1.0F : 0.0F;
             }).out;
  }
}

void append_one_hot(Image& image, const Mask& mask, int label_count) {
  const Index first_channel = std::exchange(image.channel_count, image.channel_count + label_count);
  image.values.resize(image.channel_count * image.get_voxel_count());
  write_one_hot(mask, label_count, image.get_channel(first_channel).data());
}

Index estimate_preparation_bytes(const Shape& shape, const Shape& resampled_case_shape, Index channel_count) {
  const Index source_voxel_count = compute_voxel_count(shape),
              resampled_voxel_count = compute_voxel_count(resampled_case_shape),
              bytes_per_voxel = 4 * channel_count + 2;
  return (2 * source_voxel_count + resampled_voxel_count) * bytes_per_voxel +
         (shape == resampled_case_shape ? 0 : 8 * std::max(source_voxel_count, resampled_voxel_count));
}

}  // namespace nnunet
