#include "dataset/cases.h"
#include "helpers/helpers.h"

namespace nnunet {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;

class CaseDiscovery : public testing::Test {
 protected:
  void create_files(std::initializer_list<const char*> names) const {
    for (const char* name : names) write_file(directory / name, "");
  }

  PredictionInputs find_inputs(Index channel_count) const {
    return find_prediction_inputs(context, directory.get_path(), channel_count, 2);
  }

  std::vector<CaseFiles> discover_training_cases() const {
    const DatasetDescription description(parse_json(
        R"({"channel_names": {"0": "MR"}, "labels": {"background": 0, "a": 1}, "file_ending": ".nrrd"})"));
    return find_training_cases(directory.get_path(), description, &context);
  }

  TemporaryDirectory directory;
  LoggingContext context;
};

TEST_F(CaseDiscovery, ReportsUnsupportedAndSkippedFiles) {
  create_files({"a_0000.png", "a_0000.jpg", "b_0000.jpg", "c.mgz", "d_0000.xyz", "e_0000.tif", "e.json",
                "notes.txt", "nested/f.png"});
  const PredictionInputs inputs = find_inputs(1);
  EXPECT_FALSE(inputs.is_single_scan);
  EXPECT_THAT(get_case_names(inputs.cases), ElementsAre("a", "e"));
  EXPECT_THAT(inputs.failures,
              ElementsAre(FieldsAre("b", HasSubstr("b_0000.jpg")), FieldsAre("c", HasSubstr("c.mgz")),
                          FieldsAre("d", HasSubstr("d_0000.xyz"))));
  EXPECT_THAT(context.log_text, HasSubstr("skipped a_0000.jpg, nested, notes.txt ("));
}

TEST_F(CaseDiscovery, ErrorListsFilesWhenNoCaseIsFound) {
  create_files({"IM0001"});
  EXPECT_ERROR(find_inputs(1), "holds no images; no supported format was recognised in IM0001");
  create_files({"a.jpg"});
  EXPECT_ERROR(find_inputs(1), "the format of a.jpg is not supported");
}

TEST_F(CaseDiscovery, DistinguishesCaseNumbersFromChannelSuffixes) {
  create_files({"patient_0001.nii", "patient_0002.nii", "pair_0000.nii", "pair_0001.nii"});
  EXPECT_THAT(get_case_names(find_inputs(1).cases), ElementsAre("patient_0001", "patient_0002"));
  EXPECT_THAT(find_inputs(1).failures, ElementsAre(FieldsAre("pair", HasSubstr("append _0000"))));
  write_png(directory / "colour_0001.png", 1, 1, "\1\2\3");
  EXPECT_THAT(get_case_names(find_inputs(3).cases), ElementsAre("colour_0001", "pair"));
  EXPECT_THAT(find_inputs(3).failures,
              ElementsAre(FieldsAre("patient", HasSubstr("patient_0000.nii is missing"))));
}

TEST_F(CaseDiscovery, PairsTrainingImagesWithTheirLabels) {
  create_files({"imagesTr/a_0000.nrrd", "labelsTr/a.seg.nrrd", "imagesTr/n_0000.nrrd", "labelsTr/n_0000.nrrd",
                "imagesTr/n_0001.nrrd", "labelsTr/n_0001.nrrd", "labelsTr/notes.txt"});
  EXPECT_THAT(get_case_names(discover_training_cases()), ElementsAre("a", "n_0000", "n_0001"));
  EXPECT_THAT(context.log_text, HasSubstr("skipped notes.txt"));
  create_files({"imagesTr/b_0000.nrrd", "labelsTr/b.npy"});
  EXPECT_ERROR(discover_training_cases(), "b.npy is not in a supported format");
  create_files({"imagesTr/c_0000.jpg"});
  EXPECT_ERROR(discover_training_cases(), "the format of c_0000.jpg is not supported");
}

TEST_F(CaseDiscovery, RejectsSingleSliceFor3dModel) {
  create_files({"17.dcm"});
  const ImageGeometry slice{{.shape = {1, 8, 8}}};
  EXPECT_ERROR(check_scan_dimensions(slice, 3, directory / "17.dcm"), "`input` must be the directory");
  EXPECT_ERROR(check_scan_dimensions({{.shape = {8, 1, 8}}}, 3), "one slice of shape [8, 1, 8]");
  EXPECT_NO_THROW(check_scan_dimensions(slice, 2));
  EXPECT_NO_THROW(check_scan_dimensions({{.shape = {2, 8, 8}}}, 3));
}

}  // namespace
}  // namespace nnunet
