// Tests of reading multi-layer label files: one-hot masks and 3D Slicer segmentations.
#include "helpers/helpers.h"

namespace nnunet {
namespace {

using namespace std::string_literals;
using testing::ElementsAre;

class LabelLayers : public testing::Test {
 protected:
  static std::string describe_segment(int index, std::string_view name, int layer, int value) {
    return fmt::format("Segment{0}_Name:={1}\nSegment{0}_Layer:={2}\nSegment{0}_LabelValue:={3}\n", index,
                       name, layer, value);
  }

  // `layers` holds three voxels for each layer.
  Buffer<Label> read_layers(const std::string& layers, const std::string& segments = "") const {
    write_file(
        file,
        fmt::format("NRRD0004\ntype: uchar\nspace: left-posterior-superior\ndimension: 4\nsizes: 3 1 1 {}\n"
                    "space directions: (1,0,0) (0,1,0) (0,0,1) none\nencoding: raw\n{}\n{}",
                    layers.size() / 3, segments, layers));
    return read_labels({}, file, {{.shape = {1, 1, 3}}}, scheme).values;
  }

  TemporaryDirectory directory;
  fs::path file = directory / "a.seg.nrrd";
  LabelScheme scheme = parse_label_scheme(R"({"labels": {"background": 0, "left_kidney": 1, "liver": 2}})");
};

TEST_F(LabelLayers, RejectsOneHotChannels) {
  EXPECT_ERROR(read_layers("\1\0\0\0\1\0\0\0\1"s), "one-hot, with 3 binary channels");
  EXPECT_ERROR(read_layers("\0\1\0\0\0\1"s), "one-hot");
  EXPECT_ERROR(read_layers("\0\0\0\0\0\1"s), "one-hot");
  EXPECT_ERROR(read_layers("\1\2\0\0\0\2"s), "layer 0 and layer 1 would both get the label value 2");
}

TEST_F(LabelLayers, MapsSegmentsByName) {
  EXPECT_THAT(
      read_layers("\0\1\2"s, describe_segment(0, "Liver", 0, 1) + describe_segment(1, "Left kidney", 0, 2)),
      ElementsAre(0, 2, 1));
  EXPECT_FALSE(is_plain_label_map({}, file));
  EXPECT_THAT(read_layers("\0\1\0\0\0\1"s,
                          describe_segment(0, "liver", 0, 1) + describe_segment(1, "left_kidney", 1, 1)),
              ElementsAre(0, 2, 1));
  EXPECT_THAT(read_layers("\0\1\0\0\0\1"s, "Segment0_Name:=liver\nSegment1_Name:=left_kidney\n"),
              ElementsAre(0, 2, 1));
}

TEST_F(LabelLayers, KeepsUnmatchedSegmentValuesAndRejectsCollisions) {
  EXPECT_THAT(
      read_layers("\0\1\2"s, describe_segment(0, "Segment_1", 0, 1) + describe_segment(1, "Segment_2", 0, 2)),
      ElementsAre(0, 1, 2));
  EXPECT_ERROR(read_layers("\0\1\2"s, describe_segment(0, "liver", 0, 1) + describe_segment(1, "cyst", 0, 2)),
               R"(segment "liver" and segment "cyst" would both get the label value 2)");
}

}  // namespace
}  // namespace nnunet
