// Tests resampling, cropping, connected components and axis reordering.
#include "image/resample.h"

#include "helpers/helpers.h"
#include "image/components.h"
#include "image/crop.h"

namespace nnunet {
namespace {

using testing::ElementsAre;

Resampling make_isotropic_resampling(int order, const Shape& input_shape, const Shape& output_shape) {
  return {{.order = order}, input_shape, output_shape, {1, 1, 1}, {1, 1, 1}};
}

// Evaluates the cubic spline through `signal`, extended by its edge values. The coefficients are solved by
// Gauss-Seidel iteration in double precision.
double evaluate_naive_spline(std::span<const float> signal, double position) {
  constexpr Index kPadding = 30;
  const Index padded_size = std::ssize(signal) + 2 * kPadding;
  std::vector<double> coefficients(padded_size);
  for (int iteration = 0; iteration < 60; ++iteration) {
    for (Index i = 0; i < padded_size; ++i) {
      coefficients[i] =
          (6.0 * signal[std::clamp<Index>(i - kPadding, 0, std::ssize(signal) - 1)] -
           coefficients[std::max<Index>(i - 1, 0)] - coefficients[std::min(i + 1, padded_size - 1)]) /
          4;
    }
  }
  double value = 0;
  for (Index i = 0; i < padded_size; ++i) {
    const double t = std::abs(position - static_cast<double>(i - kPadding));
    value += coefficients[i] * (t < 1 ? 2.0 / 3 - t * t + t * t * t / 2 : t < 2 ? std::pow(2 - t, 3) / 6 : 0);
  }
  return value;
}

TEST(Resample, CubicMatchesNaiveSplineAlongEachAxis) {
  Random random{1};
  const Buffer<float> signal = make_random_floats(11, random);
  const auto [min_value, max_value] = std::ranges::minmax(signal);
  for (int axis = 0; axis < 3; ++axis) {
    for (const Index length : {4, 29}) {
      Shape input_shape{1, 1, 1}, output_shape = input_shape;
      input_shape[axis] = 11;
      output_shape[axis] = length;
      const Image result = resample_volume(Image(1, input_shape, signal),
                                           make_isotropic_resampling(3, input_shape, output_shape));
      for (Index i = 0; i < length; ++i) {
        const double expected = evaluate_naive_spline(
            signal, (static_cast<double>(i) + 0.5) * 11 / static_cast<double>(length) - 0.5);
        EXPECT_NEAR(result.values[i], std::clamp<double>(expected, min_value, max_value), 1e-5)
            << axis << " " << i;
      }
    }
  }
}

TEST(Resample, RoundsShapeHalfToEvenAndRejectsOversizedShape) {
  EXPECT_THAT(compute_resampled_shape({5, 7, 1}, {1, 1, 1}, {2, 2, 4}), ElementsAre(2, 4, 1));
  EXPECT_ERROR(compute_resampled_shape({100, 100, 100}, {1000, 1000, 1000}, {1, 1, 1}), "wrong unit");
}

TEST(Resample, UsesNearestNeighborAlongAnisotropicAxis) {
  const auto get_separate_axis = [](const Spacing& input_spacing, const Spacing& output_spacing) {
    return Resampling({}, {4, 4, 4}, {6, 6, 6}, input_spacing, output_spacing).separate_axis;
  };
  EXPECT_EQ(get_separate_axis({5, 4.9, 1}, {1, 1, 1}), 0);
  EXPECT_EQ(get_separate_axis({1, 1, 1}, {1, 4, 1}), 1);
  EXPECT_EQ(get_separate_axis({3, 1, 1}, {1, 1, 1}), -1);
  EXPECT_EQ(get_separate_axis({5, 5, 1}, {9, 1, 1}), -1);
  EXPECT_THAT(AxisTable(4, 2, 0).indices, ElementsAre(1, 3));
  EXPECT_THAT(AxisTable(4, 6, 0).indices, ElementsAre(0, 1, 1, 2, 3, 3));
}

Label resample_to_one_voxel(const Shape& shape, const Buffer<Label>& labels, LabelTiebreak tiebreak) {
  return resample_volume(Mask(1, shape, labels),
                         Resampling({.order = 1, .force_separate_z = false, .tiebreak = tiebreak}, shape,
                                    {1, 1, 1}, {1, 1, 1}, {1, 1, 1}))
      .values[0];
}

TEST(Resample, SelectsLabelWithLargestWeightAndBreaksTies) {
  // The nearest voxel is the last one.
  EXPECT_EQ(resample_to_one_voxel({1, 2, 2}, {3, 1, 4, 2}, LabelTiebreak::nearest), 2);
  EXPECT_EQ(resample_to_one_voxel({1, 2, 2}, {3, 1, 4, 2}, LabelTiebreak::lowest), 1);
  EXPECT_EQ(resample_to_one_voxel({1, 2, 2}, {3, 1, 4, 2}, LabelTiebreak::highest), 4);
  EXPECT_EQ(resample_to_one_voxel({2, 2, 2}, {5, 5, 5, 3, 3, 3, 1, 1}, LabelTiebreak::nearest), 3);
  for (const LabelTiebreak tiebreak : {LabelTiebreak::nearest, LabelTiebreak::lowest, LabelTiebreak::highest})
    EXPECT_EQ(resample_to_one_voxel({2, 2, 2}, {2, 2, 2, 1, 1, 3, 3, 4}, tiebreak), 2);
}

TEST(Crop, FillsHolesOnlyInThreeDimensions) {
  for (const Index depth : {1, 3}) {
    Image image(1, {depth, 3, 4}, 1);
    image.get_row(0, depth / 2, 1)[1] = image.get_row(0, 0, 0)[3] = 0;
    Mask mask(1, image.shape, 0);
    mark_outside_voxels(image, mask);
    EXPECT_EQ(mask.get_row(0, depth / 2, 1)[1], depth == 1 ? kOutsideLabel : 0);
    EXPECT_EQ(mask.get_row(0, 0, 0)[3], kOutsideLabel);
  }
}

TEST(Crop, UncropInvertsCrop) {
  Image image(2, {5, 6, 7}, 0);
  EXPECT_EQ(compute_nonzero_box(image), (Box{{}, image.shape}));
  image.get_row(0, 1, 4)[2] = image.get_row(1, 3, 2)[5] = -1;
  const Box box = compute_nonzero_box(image);
  EXPECT_EQ(box, (Box{{1, 2, 2}, {4, 5, 6}}));
  EXPECT_EQ(uncrop_volume(crop_volume(image, box), box, image.shape), image);
}

// The voxel count of each 26-connected component of label 1, by recursive flood fill.
std::vector<Index> compute_naive_component_sizes(Mask mask) {
  std::vector<Index> sizes;
  const std::function<Index(Index, Index, Index)> flood_fill = [&](Index z, Index y, Index x) -> Index {
    if (z < 0 || y < 0 || x < 0 || z >= mask.shape[0] || y >= mask.shape[1] || x >= mask.shape[2] ||
        mask.get_row(0, z, y)[x] != 1)
      return 0;
    mask.get_row(0, z, y)[x] = 0;
    Index voxel_count = 1;
    for (Index i = 0; i < 27; ++i) voxel_count += flood_fill(z + i / 9 - 1, y + i / 3 % 3 - 1, x + i % 3 - 1);
    return voxel_count;
  };
  for (Index i = 0; i < mask.get_voxel_count(); ++i) {
    if (const Index voxel_count = flood_fill(i / mask.shape[2] / mask.shape[1],
                                             i / mask.shape[2] % mask.shape[1], i % mask.shape[2]);
        voxel_count > 0)
      sizes.push_back(voxel_count);
  }
  return sizes;
}

TEST(ConnectedComponents, SizesMatchFloodFill) {
  Random random{3};
  for (int trial = 0; trial < 30; ++trial) {
    Mask mask(1, {1 + random.uniform_int(6), 1 + random.uniform_int(9), 1 + random.uniform_int(12)});
    for (Label& label : mask.values) label = static_cast<Label>(random.uniform_int(3 + trial / 4));
    EXPECT_EQ(find_connected_components(mask, std::array{1}).voxel_counts,
              compute_naive_component_sizes(mask));
  }
}

TEST(Axes, InverseOrderRestoresVolume) {
  Random random{4};
  const Image image(2, {3, 34, 5}, make_random_floats(Index{2} * 3 * 34 * 5, random));
  AxisOrder order;
  do {
    for (int flip_bits = 0; flip_bits < 8; ++flip_bits) {
      order.is_flipped = {(flip_bits & 1) != 0, (flip_bits & 2) != 0, (flip_bits & 4) != 0};
      EXPECT_EQ(reorder_axes(reorder_axes(image, order), order.get_inverse()), image);
      EXPECT_EQ(order.compose_with(order.get_inverse()), AxisOrder());
      Image flipped_image = image;
      flip_axes_in_place<float>(flipped_image.values, image.shape, order.is_flipped);
      EXPECT_EQ(flipped_image, reorder_axes(image, {.is_flipped = order.is_flipped}));
    }
  } while (std::ranges::next_permutation(order.source_axes).found);
}

}  // namespace
}  // namespace nnunet
