#include "augment/patch_params.h"

#include <numeric>

namespace nnunet {
namespace {

constexpr double kRadiansPerDegree = std::numbers::pi / 180;

Matrix multiply_matrices(const Matrix& a, const Matrix& b) {
  Matrix result{};
  for (int i = 0; i < 3; ++i) {
    for (int j = 0; j < 3; ++j) result[i][j] = a[i][0] * b[0][j] + a[i][1] * b[1][j] + a[i][2] * b[2][j];
  }
  return result;
}

Matrix make_rotation_matrix(int axis, double angle) {
  const int first_axis = (axis + 1) % 3, second_axis = (axis + 2) % 3;
  Matrix result = kIdentity;
  result[first_axis][first_axis] = result[second_axis][second_axis] = std::cos(angle);
  result[second_axis][first_axis] = std::sin(angle);
  result[first_axis][second_axis] = -std::sin(angle);
  return result;
}

Index floor_divide_by_two(Index value) { return value >> 1; }

template <class T>
void shuffle_values(std::vector<T>& values, Random& random) {
  for (Index i = std::ssize(values) - 1; i > 0; --i) std::swap(values[i], values[random.uniform_int(i + 1)]);
}

std::optional<Matrix> sample_affine_matrix(const PatchConfig& config, Random& random) {
  const AugmentationSettings& settings = config.augmentation;
  const bool should_rotate = random.bernoulli(settings.rotation_probability),
             should_scale = random.bernoulli(settings.scaling_probability);
  if (!should_rotate && !should_scale) return std::nullopt;
  Matrix affine_matrix = kIdentity;
  const double isotropic_scale = random.uniform(settings.scaling[0], settings.scaling[1]);
  for (int axis = config.is_in_plane() ? 1 : 0; should_scale && axis < 3; ++axis) {
    affine_matrix[axis][axis] =
        settings.scale_per_axis ? random.uniform(settings.scaling[0], settings.scaling[1]) : isotropic_scale;
  }
  for (int axis = 0; should_rotate && axis < (config.is_in_plane() ? 1 : 3); ++axis) {
    if (!random.bernoulli(settings.rotation_per_axis)) continue;
    affine_matrix = multiply_matrices(
        make_rotation_matrix(
            axis, random.uniform(-config.get_max_rotation_angle(), config.get_max_rotation_angle())),
        affine_matrix);
  }
  return affine_matrix;
}

AxisOrder sample_axis_order(const PatchConfig& config, Random& random) {
  std::vector<int> equal_length_axes;
  for (int axis = 3 - config.dimension_count; axis < 3; ++axis) {
    if (std::count(config.patch_size.end() - config.dimension_count, config.patch_size.end(),
                   config.patch_size[axis]) > 1)
      equal_length_axes.push_back(axis);
  }
  AxisOrder axis_order;
  if (!equal_length_axes.empty() && random.bernoulli(config.augmentation.axis_swap_probability)) {
    shuffle_values(equal_length_axes, random);
    AxisOrder quarter_turn;
    std::swap(quarter_turn.source_axes[equal_length_axes[0]], quarter_turn.source_axes[equal_length_axes[1]]);
    quarter_turn.is_flipped[equal_length_axes[0]] = true;
    for (Index turn_count = random.uniform_int(4); turn_count > 0; --turn_count)
      axis_order = axis_order.compose_with(quarter_turn);
  }
  if (!equal_length_axes.empty() && random.bernoulli(config.augmentation.axis_swap_probability)) {
    std::vector<int> shuffled_axes = equal_length_axes;
    shuffle_values(shuffled_axes, random);
    AxisOrder transposition;
    for (std::size_t i = 0; i < equal_length_axes.size(); ++i)
      transposition.source_axes[equal_length_axes[i]] = shuffled_axes[i];
    axis_order = axis_order.compose_with(transposition);
  }
  for (const int axis : config.mirror_axes)
    axis_order.is_flipped[axis] = axis_order.is_flipped[axis] != random.bernoulli(0.5);
  return axis_order;
}

double sample_value(const IntensityTransformSettings& settings, Random& random) {
  const auto [min_value, max_value] = settings.range;
  const auto sample_split_range = [&](double lower_range_end, double upper_range_begin) {
    if (min_value >= lower_range_end || max_value <= upper_range_begin)
      return random.uniform(min_value, max_value);
    return random.bernoulli(0.5) ? random.uniform(min_value, lower_range_end)
                                 : random.uniform(upper_range_begin, max_value);
  };
  switch (settings.transform) {
    case IntensityTransform::brightness:
    case IntensityTransform::contrast:
    case IntensityTransform::unclipped_contrast:
    case IntensityTransform::gamma:
    case IntensityTransform::inverted_gamma:
      return sample_split_range(1, 1);
    case IntensityTransform::local_gamma:
      return sample_split_range(0.8, 1.5);
    default:
      return random.uniform(min_value, max_value);
  }
}

void sample_intensity_params(const PatchConfig& config, const IntensityTransformSettings& settings,
                             Random& random, std::vector<IntensityParams>& intensity_params) {
  if (!random.bernoulli(settings.probability)) return;
  const double shared_value = sample_value(settings, random);
  for (Index channel = 0; channel < config.channel_count; ++channel) {
    if (!random.bernoulli(settings.per_channel)) continue;
    const double value =
        settings.transform == IntensityTransform::noise ? shared_value : sample_value(settings, random);
    IntensityParams& params = intensity_params.emplace_back(
        IntensityParams{settings.transform, channel, {value, value, value}, random.generate_uint64()});
    if (settings.transform == IntensityTransform::blur && config.augmentation.blur_per_axis) {
      params.values = {value, sample_value(settings, random), sample_value(settings, random)};
    }
    if (settings.transform == IntensityTransform::low_resolution && config.is_in_plane())
      params.values[0] = 1;
  }
}

std::vector<MorphologyParams> sample_morphology(const PatchConfig& config, Random& random) {
  using Operation = MorphologyParams::Operation;
  std::vector<MorphologyParams> operations;
  std::vector<Label> labels(config.previous_stage_label_count);
  std::ranges::iota(labels, 1);
  shuffle_values(labels, random);
  if (random.bernoulli(config.augmentation.cascade_morphology_probability)) {
    for (const Label label : labels) {
      if (!random.bernoulli(config.augmentation.cascade_morphology_per_label)) continue;
      operations.push_back({static_cast<Operation>(random.uniform_int(4)), label, random.uniform(1, 8)});
    }
  }
  if (random.bernoulli(config.augmentation.cascade_removal_probability)) {
    constexpr double kRemovalProbabilityPerLabel = 0.5;
    for (const Label label : labels) {
      if (random.bernoulli(kRemovalProbabilityPerLabel))
        operations.push_back({Operation::remove_component, label, random.uniform()});
    }
  }
  return operations;
}

}  // namespace

bool PatchConfig::is_in_plane() const {
  return dimension_count == 2 ||
         (augmentation.in_plane_if_anisotropic && std::ranges::max(patch_size) > 3 * patch_size[0]);
}

double PatchConfig::get_max_rotation_angle() const {
  if (dimension_count == 2 &&
      2 * std::max(patch_size[1], patch_size[2]) > 3 * std::min(patch_size[1], patch_size[2]))
    return 15 * kRadiansPerDegree;
  return (is_in_plane() ? 180 : 30) * kRadiansPerDegree;
}

Shape PatchConfig::compute_crop_shape() const {
  if (!augmentation.enabled) return patch_size;
  const std::array patch_lengths{static_cast<double>(patch_size[0]), static_cast<double>(patch_size[1]),
                                 static_cast<double>(patch_size[2])};
  std::array<double, 3> rotated_lengths = patch_lengths;
  // Like nnU-Net, rotates the patch size as a row vector about each axis, in one direction only and by at
  // most 90 degrees.
  for (int axis = 0; axis < (dimension_count == 2 ? 1 : 3); ++axis) {
    const Matrix rotation =
        make_rotation_matrix(axis, std::min(get_max_rotation_angle(), 90 * kRadiansPerDegree));
    for (int i = 0; i < 3; ++i)
      rotated_lengths[i] = std::max(
          rotated_lengths[i], std::abs(patch_lengths[0] * rotation[0][i] + patch_lengths[1] * rotation[1][i] +
                                       patch_lengths[2] * rotation[2][i]));
  }
  Shape crop_shape = patch_size;
  for (int axis = is_in_plane() ? 1 : 0; axis < 3; ++axis)
    crop_shape[axis] = static_cast<Index>(rotated_lengths[axis] / augmentation.margin_scale);
  return crop_shape;
}

Box sample_crop(const PatchConfig& config, const CaseSamplingInfo& sampling_info, bool force_foreground,
                Random& random) {
  const ClassLocations& locations =
      force_foreground && !sampling_info.foreground_locations.empty()
          ? sampling_info
                .foreground_locations[random.uniform_int(std::ssize(sampling_info.foreground_locations))]
          : sampling_info.annotated_locations;
  const auto* center = locations.voxels.empty()
                           ? nullptr
                           : &locations.voxels[random.uniform_int(std::ssize(locations.voxels))];
  const Shape crop_shape = config.compute_crop_shape();
  Box crop;
  for (int axis = 0; axis < 3; ++axis) {
    // A random crop's margin may extend beyond the case. Its patch may do so only if the case is smaller than
    // the patch. A centred crop is not clamped.
    const Index padding =
        std::max(crop_shape[axis] - config.patch_size[axis], crop_shape[axis] - sampling_info.shape[axis]);
    const Index min_begin = floor_divide_by_two(-padding),
                max_begin = sampling_info.shape[axis] - min_begin - crop_shape[axis];
    crop.begin[axis] = center != nullptr ? (*center)[axis] - crop_shape[axis] / 2
                                         : min_begin + random.uniform_int(max_begin - min_begin + 1);
    crop.end[axis] = crop.begin[axis] + crop_shape[axis];
  }
  return crop;
}

PatchParams sample_augmentation(const PatchConfig& config, Random& random) {
  PatchParams params;
  if (!config.augmentation.enabled) {
    for (const int axis : config.mirror_axes) params.axis_order.is_flipped[axis] = random.bernoulli(0.5);
    return params;
  }
  params.affine_matrix = sample_affine_matrix(config, random);
  params.axis_order = sample_axis_order(config, random);
  for (const auto& group : config.augmentation.effects)
    sample_intensity_params(config, group[random.uniform_int(std::ssize(group))], random,
                            params.intensity_params);
  params.morphology = sample_morphology(config, random);
  return params;
}

}  // namespace nnunet
