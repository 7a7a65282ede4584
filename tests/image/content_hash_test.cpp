// Tests the content hash of single-file, detached and multi-channel images.
#include "formats/hash.h"
#include "helpers/helpers.h"

namespace nnunet {
namespace {

// Also checks that every way of computing the hash agrees.
std::string read_content_hash(const fs::path& file) {
  const std::array files{file};
  const Scan scan = read_scan({}, {}, files, 0);
  std::string mask_hash;
  read_mask({}, file, scan.geometry, &mask_hash);
  EXPECT_EQ(scan.content_hash, hash_image_files(files)) << file;
  EXPECT_EQ(scan.content_hash, mask_hash) << file;
  return scan.content_hash;
}

TEST(ContentHash, EqualsSha256ForSingleFile) {
  const TemporaryDirectory directory;
  for (const char* name : {"a.nii", "a.nii.gz", "a.nrrd", "a.mha", "a.gipl", "a.png", "a.bmp", "a.tif"}) {
    write_mask(directory / name, Mask(1, {1, 3, 4}, 1), {{.shape = {1, 3, 4}, .dimension_count = 2}});
    EXPECT_EQ(read_content_hash(directory / name), compute_file_sha256(directory / name)) << name;
  }
}

TEST(ContentHash, CoversDataFilesAndSidecarsButNotFileNames) {
  const TemporaryDirectory directory;
  write_file(directory / "a.mhd",
             "NDims = 3\nDimSize = 2 1 1\nElementType = MET_UCHAR\nElementDataFile = a.raw\n");
  write_file(directory / "a.raw", "\1\2");
  const std::string detached_hash = read_content_hash(directory / "a.mhd");
  write_file(directory / "a.raw", "\1\3");
  EXPECT_NE(read_content_hash(directory / "a.mhd"), detached_hash);

  write_mask(directory / "b.tif", Mask(1, {2, 3, 4}, 1), {{.shape = {2, 3, 4}}});
  const std::string stack_hash = read_content_hash(directory / "b.tif");
  fs::rename(directory / "b.tif", directory / "c_0000.tif");
  fs::rename(directory / "b.json", directory / "c.json");
  EXPECT_EQ(read_content_hash(directory / "c_0000.tif"), stack_hash);
  write_file(directory / "c.json", R"({"spacing": [2, 1, 1]})");
  EXPECT_NE(read_content_hash(directory / "c_0000.tif"), stack_hash);
}

TEST(ContentHash, DependsOnChannelOrder) {
  const TemporaryDirectory directory;
  const std::array files{directory / "a.nii", directory / "b.nii"};
  write_mask(files[0], Mask(1, {1, 1, 1}, 0), {});
  write_mask(files[1], Mask(1, {1, 1, 1}, 1), {});
  EXPECT_EQ(read_scan({}, {}, files, 2).content_hash, hash_image_files(files));
  EXPECT_NE(hash_image_files(std::array{files[1], files[0]}), hash_image_files(files));
}

}  // namespace
}  // namespace nnunet
