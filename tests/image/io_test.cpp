// Tests reading and writing scans and masks in each format.
#include "helpers/helpers.h"

namespace nnunet {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

Phantom make_small_phantom(Index depth = 6) {
  return make_phantom({.shape = {depth, 10, 12}, .relative_variation = 0}, 0);
}

Scan read_single_file(const fs::path& file, const Context& context = {}, const ImageReader& reader = {},
                      Index channel_count = 1) {
  return read_scan(context, reader, std::array{file}, channel_count);
}

class ImageFormat : public testing::TestWithParam<const char*> {
 protected:
  TemporaryDirectory directory;
  std::string extension = GetParam();
  fs::path file = directory / ("mask" + extension);
  Phantom phantom = make_small_phantom(extension == ".png" || extension == ".bmp" ? 1 : 6);
};

TEST_P(ImageFormat, PreservesLabelsAndSpacing) {
  write_mask(file, phantom.mask, phantom.scan.geometry);
  EXPECT_EQ(read_mask_file(file), phantom.mask);
  const Spacing expected_spacing = phantom.mask.shape[0] == 1 ? Spacing{999, 1, 1} : Spacing{1.5, 1, 1};
  EXPECT_EQ(read_image_geometry(ImageReader::from_extension(extension), file).get_spacing(),
            expected_spacing);
}

TEST_P(ImageFormat, RejectsTruncatedFile) {
  write_mask(file, phantom.mask, phantom.scan.geometry);
  const Bytes bytes = read_file(file);
  for (const std::size_t size : {std::size_t{0}, bytes.size() / 2, bytes.size() - 30}) {
    write_file(file, as_string_view(bytes).substr(0, size));
    EXPECT_ERROR(read_mask_file(file), file.string()) << size << " of " << bytes.size();
  }
}

INSTANTIATE_TEST_SUITE_P(Images, ImageFormat,
                         testing::Values(".nii.gz", ".nii", ".nrrd", ".mha", ".gipl", ".png", ".bmp",
                                         ".tiff"));

TEST(Nifti, MaskPreservesShearedTransformOfImage) {
  const TemporaryDirectory directory;
  Phantom phantom = make_small_phantom();
  const NiftiTransforms transforms{0, 2, 2, {1, 1, 1, 1.5}, {}, {1, 0.25, 0, 3, 0, 1, 0, 4, 0, 0, 1.5, 5}};
  phantom.scan.geometry.stored_grid.nifti_transforms = transforms;
  write_image(directory / "image.nii.gz", phantom.scan.image, phantom.scan.geometry);
  write_mask(directory / "mask.nii.gz", phantom.mask, read_single_file(directory / "image.nii.gz").geometry);
  const NiftiTransforms written_transforms = read_image_geometry({}, directory / "mask.nii.gz")
                                                 .stored_grid.nifti_transforms.value_or(NiftiTransforms());
  EXPECT_EQ(written_transforms.sform, transforms.sform);
  EXPECT_EQ(written_transforms.sform_code, 2);
  EXPECT_EQ(written_transforms.qform_code, 0);
}

TEST(ImageReading, ReplacesAndLogsNonFiniteValues) {
  const TemporaryDirectory directory;
  Phantom phantom = make_small_phantom();
  phantom.scan.image.values[3] = NAN;
  phantom.scan.image.values[4] = -INFINITY;
  for (const char* name : {"a.nii.gz", "a.nrrd"}) {
    write_image(directory / name, phantom.scan.image, phantom.scan.geometry);
    const LoggingContext context;
    const Image image = read_single_file(directory / name, context).image;
    EXPECT_THAT(std::span(image.values).subspan(3, 2), ElementsAre(0, 0));
    EXPECT_THAT(context.log_text, HasSubstr("2 voxels"));
  }
}

TEST(ImageReading, RealignsMaskWithDifferentAxisOrder) {
  const TemporaryDirectory directory;
  const Phantom phantom = make_small_phantom();
  const AxisOrder order{{2, 0, 1}, {true, false, true}};
  write_mask(directory / "mask.nrrd", reorder_axes(phantom.mask, order),
             {reorder_axes(phantom.scan.geometry.stored_grid, order)});
  EXPECT_EQ(read_mask({}, directory / "mask.nrrd", phantom.scan.geometry), phantom.mask);
}

TEST(ImageReading, AcceptsRoundingErrorAndRejectsGridMismatch) {
  const TemporaryDirectory directory;
  const Phantom phantom = make_small_phantom();
  ImageGeometry shifted_geometry = phantom.scan.geometry;
  shifted_geometry.stored_grid.origin[0] += 1e-3;
  write_mask(directory / "mask.nii", phantom.mask, shifted_geometry);
  EXPECT_EQ(read_mask({}, directory / "mask.nii", phantom.scan.geometry), phantom.mask);
  shifted_geometry.stored_grid.origin[0] += 2;
  write_mask(directory / "mask.nii", phantom.mask, shifted_geometry);
  EXPECT_ERROR(read_mask({}, directory / "mask.nii", phantom.scan.geometry), "up to 2 mm");
  EXPECT_EQ(read_mask({.trust_arrays = true}, directory / "mask.nii", phantom.scan.geometry), phantom.mask);
}

TEST(ImageReading, RoundsFloatLabelsAndRejectsFractions) {
  const TemporaryDirectory directory;
  const ImageGeometry geometry{{.shape = {1, 1, 2}}};
  write_image(directory / "mask.nii", Image(1, {1, 1, 2}, Buffer<float>{0, 0.9999999F}), geometry);
  EXPECT_THAT(read_mask_file(directory / "mask.nii").values, ElementsAre(0, 1));
  write_image(directory / "mask.nii", Image(1, {1, 1, 2}, Buffer<float>{0, 10.92F}), geometry);
  EXPECT_ERROR(read_mask_file(directory / "mask.nii"), "not a label map");
}

TEST(ImageReading, ReducesGrayscaleRgbToOneChannel) {
  const TemporaryDirectory directory;
  const ImageReader reader = ImageReader::from_name("NaturalImage2DIO");
  write_png(directory / "grey.png", 1, 2, "\x01\x01\x01\x02\x02\x02");
  EXPECT_THAT(read_single_file(directory / "grey.png", {}, reader).image.values, ElementsAre(1, 2));
  write_png(directory / "colour.png", 1, 2, "\x01\x03\x05\x02\x04\x06");
  EXPECT_THAT(read_single_file(directory / "colour.png", {}, reader, 3).image.values,
              ElementsAre(1, 2, 3, 4, 5, 6));
  EXPECT_ERROR(read_single_file(directory / "colour.png", {}, reader), "gives 3 channels");
}

TEST(ImageReading, ReorientedImageIsIndependentOfStoredAxisOrder) {
  const TemporaryDirectory directory;
  const Phantom phantom = make_small_phantom();
  const ImageReader reader = ImageReader::from_name("NibabelIOWithReorient");
  write_image(directory / "a.nii", phantom.scan.image, phantom.scan.geometry);
  const AxisOrder order{{1, 2, 0}, {false, true, true}};
  write_image(directory / "b.nii", reorder_axes(phantom.scan.image, order),
              {reorder_axes(phantom.scan.geometry.stored_grid, order)});
  const Scan a = read_single_file(directory / "a.nii", {}, reader),
             b = read_single_file(directory / "b.nii", {}, reader);
  EXPECT_EQ(a.image, b.image);
  EXPECT_EQ(a.image, reorder_axes(phantom.scan.image, {.is_flipped = {false, true, true}}));
  EXPECT_EQ(get_orientation_code(b.geometry.get_grid()), "RAS");
  EXPECT_EQ(a.geometry.get_spacing(), b.geometry.get_spacing());
}

TEST(ImageWriting, Uses16BitsForLabelsAbove255) {
  const TemporaryDirectory directory;
  write_mask(directory / "a.nii", Mask(1, {1, 1, 8}, 255), {{.shape = {1, 1, 8}}});
  write_mask(directory / "b.nii", Mask(1, {1, 1, 8}, 256), {{.shape = {1, 1, 8}}});
  EXPECT_EQ(fs::file_size(directory / "b.nii") - fs::file_size(directory / "a.nii"), 8);
}

TEST(Nifti, ReaderSelectsBetweenConflictingQformAndSform) {
  const TemporaryDirectory directory;
  const auto read_grid = [&](const NiftiTransforms& transforms, const char* reader_name,
                             const char* warning_pattern) {
    write_mask(directory / "a.nii", Mask(1, {2, 2, 2}, 1),
               {{.shape = {2, 2, 2}, .nifti_transforms = transforms}});
    const LoggingContext context;
    Grid grid = read_single_file(directory / "a.nii", context, ImageReader::from_name(reader_name))
                    .geometry.stored_grid;
    EXPECT_THAT(context.log_text, testing::ContainsRegex(warning_pattern));
    return grid;
  };
  NiftiTransforms transforms{1, 2, 2, {1, 1, 1, 1}, {0, 0, 0, 0, 0, 7}, {1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 9}};
  EXPECT_EQ(read_grid(transforms, "SimpleITKIO", "qform .*7.* sform .*9.* the qform is used").origin[2], 7);
  EXPECT_EQ(read_grid(transforms, "NibabelIO", "the sform is used").origin[2], 9);
  transforms.qform_code = 0;
  transforms.pixdim[3] = 4;
  EXPECT_EQ(read_grid(transforms, "NibabelIO", "pixdim .4, 1, 1. .* spacing .1, 1, 1.").spacing[0], 4);
}

TEST(ImageReading, DetectsCorruptionInChecksummedFormats) {
  const TemporaryDirectory directory;
  for (const char* name : {"a.nii.gz", "a.nrrd", "a.mha", "a.png"}) {
    const Phantom phantom = make_phantom({.shape = {1, 200, 200}}, 0);
    const Buffer<float>& noise = phantom.scan.image.values;
    const Mask mask(1, phantom.mask.shape, Buffer<Label>(noise.begin(), noise.end()));
    write_mask(directory / name, mask, phantom.scan.geometry);
    const Bytes original_bytes = read_file(directory / name);
    for (std::size_t offset_from_end = 1; offset_from_end < 20000;
         offset_from_end += 1 + offset_from_end / 32) {
      Bytes corrupt_bytes = original_bytes;
      corrupt_bytes[corrupt_bytes.size() - offset_from_end] ^= 4;
      write_file(directory / name, as_string_view(corrupt_bytes));
      try {
        ASSERT_EQ(read_mask_file(directory / name), mask)
            << name << ", byte " << offset_from_end << " from the end";
      } catch (const Error& error) {
        EXPECT_THAT(error.what(), HasSubstr(name));
      }
    }
  }
}

}  // namespace
}  // namespace nnunet
