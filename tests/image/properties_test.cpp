// Property tests of I/O, cropping and reorientation on random volumes.
#include "helpers/helpers.h"
#include "image/crop.h"

namespace nnunet {
namespace {

class RandomVolume : public testing::TestWithParam<int> {
 protected:
  AxisOrder make_random_order() {
    AxisOrder order{.is_flipped = {random.bernoulli(0.5), random.bernoulli(0.5), random.bernoulli(0.5)}};
    for (Index i = random.uniform_int(6); i > 0; --i) std::ranges::next_permutation(order.source_axes);
    return order;
  }

  // Rotated by up to 23 degrees, and in any of the 48 orientations.
  Grid make_random_grid() {
    const double angle = random.uniform(-0.4, 0.4), sine = std::sin(angle), cosine = std::cos(angle);
    Grid grid{.directions = {{{0, 0, 1}, {-sine, cosine, 0}, {cosine, sine, 0}}}};
    for (int axis = 0; axis < 3; ++axis) {
      grid.shape[axis] = 1 + random.uniform_int(40);
      grid.spacing[axis] = random.uniform(0.2, 6);
      grid.origin[axis] = random.uniform(-500, 500);
    }
    return reorder_axes(grid, make_random_order());
  }

  Random random{static_cast<std::uint64_t>(GetParam())};
  Grid grid = make_random_grid();
  Image image{1, grid.shape, make_random_floats(compute_voxel_count(grid.shape), random)};
};

TEST_P(RandomVolume, RoundTripsThroughEachFormat) {
  const TemporaryDirectory directory;
  Mask mask(1, grid.shape);
  const Index label_count = random.bernoulli(0.5) ? 3 : INT16_MAX;
  for (Label& label : mask.values) label = static_cast<Label>(random.uniform_int(label_count));
  for (const std::string extension : {".nii.gz", ".nii", ".nrrd", ".mha"}) {
    write_image(directory / ("image" + extension), image, {grid});
    write_mask(directory / ("mask" + extension), mask, {grid});
    const Scan scan = read_scan({}, {}, std::array{directory / ("image" + extension)}, 1);
    EXPECT_EQ(scan.image, image) << extension;
    EXPECT_LT(compute_grid_distance(scan.geometry.stored_grid, grid).max_millimeters, 1e-3) << extension;
    EXPECT_EQ(read_mask({}, directory / ("mask" + extension), scan.geometry), mask) << extension;
  }
}

TEST_P(RandomVolume, RoundTripsThroughNonzeroCrop) {
  Box box;
  Shape padded_shape{};
  for (int axis = 0; axis < 3; ++axis) {
    box.begin[axis] = random.uniform_int(4);
    box.end[axis] = box.begin[axis] + grid.shape[axis];
    padded_shape[axis] = box.end[axis] + random.uniform_int(4);
  }
  const Image padded_image = uncrop_volume(image, box, padded_shape);
  ASSERT_EQ(padded_image.shape, padded_shape);
  EXPECT_EQ(compute_nonzero_box(padded_image), box);
  EXPECT_EQ(crop_volume(padded_image, box), image);
}

TEST_P(RandomVolume, ReorientationPreservesPhysicalCoordinates) {
  const AxisOrder order = make_random_order(), next_order = make_random_order();
  const Image reordered_image = reorder_axes(image, order);
  EXPECT_EQ(reorder_axes(reordered_image, order.get_inverse()), image);
  EXPECT_EQ(reorder_axes(reordered_image, next_order), reorder_axes(image, order.compose_with(next_order)));
  EXPECT_EQ(compute_reorientation(reorder_axes(grid, order), grid), order.get_inverse());

  const auto find_max_position = [](const Image& volume, const Grid& volume_grid) {
    const Index i = std::ranges::max_element(volume.values) - volume.values.begin();
    const Shape voxel_index{i / volume_grid.shape[2] / volume_grid.shape[1],
                            i / volume_grid.shape[2] % volume_grid.shape[1], i % volume_grid.shape[2]};
    return volume_grid.compute_physical_point({static_cast<double>(voxel_index[0]),
                                               static_cast<double>(voxel_index[1]),
                                               static_cast<double>(voxel_index[2])});
  };
  EXPECT_THAT(find_max_position(reordered_image, reorder_axes(grid, order)),
              testing::Pointwise(testing::DoubleNear(1e-9), find_max_position(image, grid)));
}

INSTANTIATE_TEST_SUITE_P(Seed, RandomVolume, testing::Range(0, 12));

}  // namespace
}  // namespace nnunet
