// Tests headers with a detached data file, and NRRD files that ITK alone rejects.
#include <bzlib.h>

#include "dataset/cases.h"
#include "formats/gzip.h"
#include "helpers/helpers.h"

namespace nnunet {
namespace {

using testing::ElementsAre;

constexpr const char* kNrrdPreamble = "NRRD0004\ntype: uchar\nspace: left-posterior-superior\n";
constexpr const char* kNrrdGrid = "dimension: 3\nsizes: 2 1 2\nspace directions: (1,0,0) (0,2,0) (0,0,3)\n";
constexpr std::string_view kVoxels = "\x1f\x8b\x03\x04";  // starts with the gzip magic number

class ImageHeader : public testing::Test {
 protected:
  void expect_voxels(const std::string& name) const {
    const Scan scan = read_scan({}, {}, std::array{directory / name}, 0);
    EXPECT_THAT(scan.image.values, ElementsAre(31, 139, 3, 4)) << name;
    EXPECT_EQ(scan.geometry.get_spacing(), (Spacing{3, 2, 1})) << name;
  }

  TemporaryDirectory directory;
};

TEST_F(ImageHeader, ReadsDetachedMetaImageAndNrrdData) {
  write_file(directory / "a.mhd",
             "ObjectType = Image\r\nNDims = 3\r\nDimSize = 2 1 2\r\nElementSpacing = 1 2 3\r\n"
             "ElementType = MET_UCHAR\r\nElementDataFile = the voxels.raw\r\n");
  write_file(directory / "a.nhdr",
             std::string(kNrrdPreamble) + kNrrdGrid + "encoding: raw\ndata file: the voxels.raw\n");
  for (const char* name : {"a.mhd", "a.nhdr"}) {
    write_file(directory / "the voxels.raw", kVoxels);
    expect_voxels(name);
    const CaseFiles files{"a", {directory / name}};
    const std::string original_hash = hash_image_files(files.image_files);
    write_file(directory / "the voxels.raw", kVoxels.substr(0, 3));
    EXPECT_NE(hash_image_files(files.image_files), original_hash);
    EXPECT_ERROR(expect_voxels(name), name);
  }
}

TEST_F(ImageHeader, ReadsNiftiPairAndRejectsAnalyze) {
  const ImageGeometry geometry{{.shape = {2, 1, 2}, .spacing = {3, 2, 1}}};
  write_mask(directory / "a.nii", Mask(1, {2, 1, 2}, 0), geometry);
  std::string header(as_string_view(read_file(directory / "a.nii")).substr(0, 348));
  header.replace(108, 4, 4, '\0').replace(344, 3, "ni1");
  write_file(directory / "a.hdr", header);
  EXPECT_ERROR(expect_voxels("a.hdr"), "the .img file with the voxel data for this header is missing");
  write_file(directory / "a.img", kVoxels);
  expect_voxels("a.hdr");
  write_file(directory / "b.hdr.gz", as_string_view(compress_gzip(header)));
  write_file(directory / "b.img.gz", as_string_view(compress_gzip(kVoxels)));
  expect_voxels("b.hdr.gz");
  write_file(directory / "a.hdr", header.replace(344, 4, 4, '\0'));
  EXPECT_ERROR(expect_voxels("a.hdr"), "Analyze");
}

TEST_F(ImageHeader, WritesOnlySingleFileFormats) {
  EXPECT_ERROR(write_mask(directory / "a.mhd", Mask(1, {1, 1, 1}, 0), {}), "use .mha");
  const DatasetDescription dataset(parse_json(
      R"({"channel_names": {"0": "CT"}, "labels": {"background": 0, "a": 1}, "file_ending": ".mhd"})"));
  EXPECT_EQ(dataset.json["file_ending"], ".mha");
}

TEST_F(ImageHeader, ReadsBzip2Nrrd) {
  std::string voxels(kVoxels), compressed_data(200, ' ');
  unsigned compressed_bytes = 200;
  ASSERT_EQ(BZ2_bzBuffToBuffCompress(compressed_data.data(), &compressed_bytes, voxels.data(), 4, 1, 0, 0),
            BZ_OK);
  const std::string file_contents = std::string(kNrrdPreamble) + kNrrdGrid + "encoding: bzip2\n\n" +
                                    compressed_data.substr(0, compressed_bytes);
  write_file(directory / "a.nrrd", file_contents);
  expect_voxels("a.nrrd");
  write_file(directory / "a.nrrd", file_contents.substr(0, file_contents.size() - 8));
  EXPECT_ERROR(expect_voxels("a.nrrd"), "truncated");
}

TEST_F(ImageHeader, ReadsNonSpatialNrrdAxisAsChannels) {
  write_file(directory / "a.nrrd",
             std::string(kNrrdPreamble) +
                 "dimension: 4\nsizes: 2 1 1 2\nspace directions: (1,0,0) (0,2,0) (0,0,3) none\n"
                 "encoding: raw\n\n" +
                 std::string(kVoxels));
  expect_voxels("a.nrrd");
  EXPECT_EQ(read_image_geometry({}, directory / "a.nrrd").channel_count, 2);
}

TEST_F(ImageHeader, ReadsCompressedBigEndianDataWithSkipsAndLongHeader) {
  using namespace std::string_literals;
  const std::string int16_voxels = "\0\x1f\0\x8b\0\3\0\4"s,
                    compressed_data(as_string_view(compress_gzip(int16_voxels)));
  const std::string nrrd_header = "NRRD0004\ntype: short\nspace: left-posterior-superior\n"s + kNrrdGrid +
                                  "endian: big\nencoding: gzip\n";
  write_file(directory / "a.nrrd",
             nrrd_header + "note:=" + std::string(100'000, 'a') + "\n\n" + compressed_data);
  write_file(directory / "a.nhdr", nrrd_header + "line skip: 1\nbyte skip: 3\ndata file: a.gz\n");
  write_file(directory / "a.gz",
             "a line\n" + std::string(as_string_view(compress_gzip("abc" + int16_voxels))));
  write_file(
      directory / "a.mhd",
      "NDims = 3\nDimSize = 2 1 2\nElementSpacing = 1 2 3\nElementType = MET_SHORT\nCompressedData = True\n"
      "BinaryDataByteOrderMSB = True\nElementDataFile = a.zraw\n");
  write_file(directory / "a.zraw", compressed_data);
  for (const char* name : {"a.nrrd", "a.nhdr", "a.mhd"}) expect_voxels(name);
}

TEST_F(ImageHeader, RejectsMetaImageThatWouldOverflowItkBuffers) {
  write_file(directory / "a.mhd",
             "NDims = 3\nDimSize = 2 1 2\nElementType = MET_UCHAR\nElementDataFile = %s%n 1 2 1\n");
  EXPECT_ERROR(expect_voxels("a.mhd"), "a list or a pattern");
  write_file(directory / "a.mhd",
             "NDims = 9999\nDimSize = 2 1 2\nElementType = MET_UCHAR\nElementDataFile = LOCAL\n");
  EXPECT_ERROR(expect_voxels("a.mhd"), "from 1 to 7");
}

TEST_F(ImageHeader, MergesSlicerLayersAndRejectsOverlap) {
  using namespace std::string_literals;
  const std::string header = kNrrdPreamble +
                             "dimension: 4\nsizes: 2 3 1 1\nkinds: list domain domain domain\n"s +
                             "space directions: none (1,0,0) (0,1,0) (0,0,1)\nencoding: raw\n\n";
  write_file(directory / "a.seg.nrrd", header + "\1\0\0\2\0\0"s);
  EXPECT_THAT(read_mask_file(directory / "a.seg.nrrd").values, ElementsAre(1, 2, 0));
  write_file(directory / "a.seg.nrrd", header + "\1\2\0\2\0\0"s);
  EXPECT_ERROR(read_mask_file(directory / "a.seg.nrrd"), "2 layers overlap in 1 voxels");
}

}  // namespace
}  // namespace nnunet
