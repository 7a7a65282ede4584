// Tests check_writable against the limits of each output format.
#include "helpers/helpers.h"

namespace nnunet {
namespace {

TEST(CheckWritable, EnforcesFormatLimits) {
  struct TestCase {
    Shape shape;
    Label max_label;
    std::vector<std::string> rejected_extensions;
  };
  const std::vector<TestCase> test_cases{{{1, 2, 3}, 255, {}},
                                         {{1, 2, 3}, 256, {".bmp"}},
                                         {{2, 2, 3}, 32766, {".png", ".bmp"}},
                                         {{1, 1, 40'000}, 1, {}},
                                         {{1, 1, 70'000}, 1, {".gipl"}},
                                         {{1, 1, 1'000'001}, 1, {".gipl", ".png"}},
                                         {{70'000, 1, 1}, 1, {".gipl", ".png", ".bmp", ".tif"}}};
  const TemporaryDirectory directory;
  for (const TestCase& test_case : test_cases) {
    const Grid grid{.shape = test_case.shape, .dimension_count = test_case.shape[0] > 1 ? 3 : 2};
    Mask mask(1, test_case.shape, 0);
    mask.values.back() = test_case.max_label;
    for (const std::string extension : {".nii.gz", ".nrrd", ".mha", ".gipl", ".png", ".bmp", ".tif"}) {
      const fs::path file = directory / ("mask" + extension);
      if (std::ranges::contains(test_case.rejected_extensions, extension)) {
        EXPECT_ERROR(check_writable(file, grid, test_case.max_label), extension + " cannot hold");
        continue;
      }
      check_writable(file, grid, test_case.max_label);
      write_mask(file, mask, {grid});
      EXPECT_TRUE(read_mask_file(file) == mask)
          << extension << " with " << mask.get_voxel_count() << " voxels";
    }
  }
}

TEST(CheckWritable, RejectsInvalidOutputPaths) {
  const TemporaryDirectory directory;
  fs::create_directory(directory / "a.json");
  EXPECT_ERROR(check_writable(directory / "a.tif", {.shape = {2, 2, 2}}), "a.json is a directory");
  EXPECT_ERROR(check_writable(directory / (std::string(245, 'a') + ".nii"), {}), "has 249 bytes");
}

TEST(ImageWriting, AcceptsUpperCaseExtensions) {
  const TemporaryDirectory directory;
  const Mask mask(1, {2, 2, 2}, 1);
  for (const char* name : {"a.MHA", "a.GIPL", "a.NRRD"}) {
    write_mask(directory / name, mask, {{.shape = mask.shape}});
    EXPECT_EQ(read_mask_file(directory / name), mask) << name;
  }
  EXPECT_THAT(list_directory(directory.get_path()), testing::SizeIs(3));
}

}  // namespace
}  // namespace nnunet
