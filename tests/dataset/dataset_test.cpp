#include "dataset/convert.h"
#include "dataset/fingerprint.h"
#include "dataset/splits.h"
#include "helpers/helpers.h"

namespace nnunet {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

TEST(Labels, RegionsOmitBackgroundChannelAndLastRegionTakesPrecedence) {
  const LabelScheme scheme = parse_label_scheme(
      R"({"labels": {"background": 0, "all": [1, 2], "core": [2], "ignore": 3}, "regions_class_order": [1, 2]})");
  EXPECT_EQ(scheme.get_output_channel_count(), 2);
  EXPECT_EQ(scheme.ignore_label, 3);
  EXPECT_EQ(scheme.targets[0].get_key() + scheme.targets[1].get_key(), "(1, 2)(2,)");
  EXPECT_EQ(scheme.logits_to_label(std::array{1.F, 1.F}.data(), 1), 2);
  EXPECT_EQ(scheme.logits_to_label(std::array{1.F, 0.F}.data(), 1), 1);
}

TEST(Labels, RejectsInvalidDefinitions) {
  EXPECT_ERROR(parse_label_scheme(R"({"labels": {"a": 1}})"), "background");
  EXPECT_ERROR(parse_label_scheme(R"({"labels": {"background": 0, "ignore": 1, "a": 2}})"), "highest");
  EXPECT_ERROR(parse_label_scheme(R"({"labels": {"background": 0, "a": 1.5}})"), "1.5 is not an integer");
  EXPECT_ERROR(
      parse_label_scheme(
          R"({"labels": {"background": 0, "core": 2, "whole": [1, 2]}, "regions_class_order": [1, 2]})"),
      "sort");
  EXPECT_THAT(parse_label_scheme(
                  R"({"labels": {"background": 0, "core": 2, "whole": [1, 2]}, "regions_class_order": [1, 2],
                              "trust_regions_class_order": true})")
                  .class_order,
              ElementsAre(1, 2));
}

TEST(Labels, RemapsNonConsecutiveValuesOnReadAndWrite) {
  const TemporaryDirectory directory;
  Json json = parse_json(R"({"labels": {"background": 0, "a": 100, "b": 200}})");
  read_label_scheme(json);
  EXPECT_EQ(json["labels"]["b"], 2);
  const LabelScheme scheme = read_label_scheme(json);
  const ImageGeometry image_geometry{{.shape = {1, 1, 3}}};
  const Mask mask(1, {1, 1, 3}, Buffer<Label>{2, 0, 1});
  write_labels(directory / "a.nii", mask, image_geometry, scheme);
  EXPECT_THAT(read_mask_file(directory / "a.nii").values, ElementsAre(200, 0, 100));
  EXPECT_EQ(read_labels({}, directory / "a.nii", image_geometry, scheme), mask);
  EXPECT_ERROR(read_labels({}, directory / "a.nii", image_geometry,
                           parse_label_scheme(R"({"labels": {"background": 0, "a": 100}})")),
               "map that value to 100");
}

TEST(Labels, DetectsLeftRightPairsByWholeWords) {
  const auto has_left_right_pair = [](const std::string& a, const std::string& b) {
    return parse_label_scheme(Json{{"labels", {{"background", 0}, {a, 1}, {b, 2}}}}.dump())
        .has_left_right_pairs();
  };
  EXPECT_TRUE(has_left_right_pair("kidney_left", "kidney_right"));
  EXPECT_TRUE(has_left_right_pair("RightParotid", "LeftParotid"));
  EXPECT_TRUE(has_left_right_pair("Lens L", "Lens R"));
  EXPECT_FALSE(has_left_right_pair("cleft", "cright"));
  EXPECT_FALSE(has_left_right_pair("left atrium", "right ventricle"));
}

TEST(DatasetDescription, ParsesLegacyLayoutAndSortsChannelsByKey) {
  const DatasetDescription description(
      parse_json(R"({"modality": {"1": "T2", "0": "CT"}, "labels": {"1": "liver", "0": "bg"},
                     "numTraining": "20"})"));
  EXPECT_EQ(description.json["numTraining"], 20);
  EXPECT_THAT(description.channel_names, ElementsAre("CT", "T2"));
  EXPECT_EQ(description.json["labels"].dump(), R"({"background":0,"liver":1})");
}

TEST(Cases, GroupsFilesByCaseAndRejectsMissingChannels) {
  const TemporaryDirectory directory;
  EXPECT_ERROR(find_cases(directory.get_path(), 1), "holds no images");
  for (const char* name :
       {"a.b_0000.nii.gz", "a.b_0001.NII.GZ", "scan_2021.nrrd", "._a_0000.nii.gz", "Thumbs.db"})
    write_file(directory / name, "");
  const auto cases = find_cases(directory.get_path(), 2);
  EXPECT_THAT(get_case_names(cases), ElementsAre("a.b", "scan_2021"));
  EXPECT_EQ(cases[0].image_files.size(), 2);
  write_file(directory / "c_0000.nii", "");
  write_file(directory / "c_0002.nii", "");
  EXPECT_ERROR(find_cases(directory.get_path(), 2), "c_0001.nii is missing");
}

TEST(Cases, ReadsCaseListFromDatasetJson) {
  setenv("NNUNET_TEST_ROOT", "/scans", 1);
  const DatasetDescription description(
      parse_json(R"({"channel_names": {"0": "MR"}, "labels": {"background": 0, "a": 1}, "file_ending": ".nii",
      "dataset": {"x": {"images": ["${NNUNET_TEST_ROOT}/x.nii"], "label": "masks/x.nii"}}})"));
  const auto cases = find_training_cases("/raw", description);
  EXPECT_EQ(cases.at(0).image_files.at(0), "/scans/x.nii");
  EXPECT_EQ(cases.at(0).label_file, "/raw/masks/x.nii");
}

TEST(Splits, UsesAndValidatesUserProvidedSplits) {
  const TemporaryDirectory directory;
  const std::vector<std::string> cases{"a", "b", "c"};
  const fs::path file = directory / "splits.json";
  EXPECT_ERROR(update_generated_splits({}, file, cases), "fold \"all\"");
  EXPECT_EQ(get_fold_split({}, file, cases, "all").validation, cases);
  write_file(file, R"([{"train": ["a"], "val": ["b"]}])");
  const LoggingContext context;
  EXPECT_THAT(get_fold_split(context, file, cases, "0").validation, ElementsAre("b"));
  EXPECT_THAT(context.log_text, HasSubstr("no split holds these 1 cases: c"));
  EXPECT_EQ(get_fold_split({}, file, cases, "3").train.size(), 2);
  EXPECT_ERROR(get_fold_split({}, file, {"a", "c"}, "0"), "not preprocessed");
}

TEST(Workspace, ResolvesDatasetByIdOrName) {
  const TemporaryDirectory directory;
  const Workspace workspace = directory.get_workspace();
  fs::create_directories(workspace.results_directory / "Dataset004_Hippocampus");
  for (const char* name : {"4", "004", "Dataset004_Hippocampus", "Task004_Hippocampus"})
    EXPECT_EQ(workspace.resolve_dataset_name(name), "Dataset004_Hippocampus");
  EXPECT_ERROR(workspace.resolve_dataset_name("Dataset004_Hipocampus"),
               "did you mean Dataset004_Hippocampus?");
}

TEST(Intensities, PoolsCasesWithEqualWeight) {
  const std::array cases{IntensitySummary(Buffer<float>(1000, 1), 10),
                         IntensitySummary(Buffer<float>{3, 5}, 10), IntensitySummary()};
  const IntensityStatistics pooled_statistics = pool_intensity_summaries(cases);
  EXPECT_DOUBLE_EQ(pooled_statistics.mean, 2.5);
  EXPECT_DOUBLE_EQ(pooled_statistics.standard_deviation, std::sqrt(2.75));
  EXPECT_EQ(pooled_statistics.percentile_99_5, 5);
}

TEST(Fingerprint, DetectsChangesAndReportsAllInvalidCases) {
  const TemporaryDirectory directory;
  const Workspace workspace = directory.get_workspace();
  const fs::path raw_directory = workspace.raw_directory / kPhantomDatasetName;
  write_phantom_dataset(raw_directory, {.case_count = 5, .test_case_count = 0});
  const LoggingContext context;
  extract_fingerprint(context, workspace, kPhantomDatasetName, {});
  extract_fingerprint(context, workspace, kPhantomDatasetName, {});
  EXPECT_THAT(context.log_text, HasSubstr("up to date"));
  write_file(raw_directory / "imagesTr/phantom_001_0000.nii.gz", "not an image");
  copy_file_atomically(raw_directory / "imagesTr/phantom_003_0000.nii.gz",
                       raw_directory / "labelsTr/phantom_003.nii.gz");
  EXPECT_ERROR(extract_fingerprint({}, workspace, kPhantomDatasetName, {}),
               "phantom_001_0000.nii.gz: not a NIfTI");
  EXPECT_ERROR(extract_fingerprint({}, workspace, kPhantomDatasetName, {}),
               "phantom_003.nii.gz is not a label map");
}

TEST(Fingerprint, SelectsReorientingReaderForMixedOrientations) {
  const TemporaryDirectory directory;
  const Workspace workspace = directory.get_workspace();
  const PhantomOptions options{.case_count = 5, .test_case_count = 0};
  write_phantom_dataset(workspace.raw_directory / kPhantomDatasetName, options);
  Json description = read_json(workspace.raw_directory / kPhantomDatasetName / "dataset.json");
  description["overwrite_image_reader_writer"] = "SimpleITKIO";
  write_json(workspace.raw_directory / kPhantomDatasetName / "dataset.json", description);
  const auto extract_reader = [&] {
    extract_fingerprint({}, workspace, kPhantomDatasetName, {});
    return Fingerprint::read(workspace.preprocessed_directory / kPhantomDatasetName / kFingerprintFile)
        .reader.value_or(ImageReader());
  };
  EXPECT_EQ(extract_reader().orientation, "LPS");
  const Scan scan = make_phantom(options, 0).scan;
  const AxisOrder flip{.is_flipped = {true, false, false}};
  write_image(workspace.raw_directory / kPhantomDatasetName / "imagesTr/phantom_000_0000.nii.gz",
              reorder_axes(scan.image, flip), {reorder_axes(scan.geometry.stored_grid, flip)});
  EXPECT_EQ(extract_reader().name, "SimpleITKIOWithReorient");
}

TEST(Convert, Splits4dImagesAndWritesNoOutputOnFailure) {
  const TemporaryDirectory directory;
  const Workspace workspace = directory.get_workspace();
  const fs::path task_directory = directory / "Task05_Pairs";
  write_file(
      task_directory / "dataset.json",
      R"({"modality": {"0": "T2", "1": "ADC"}, "labels": {"0": "background", "1": "a"}, "training": []})");
  write_mask(task_directory / "labelsTr/x.nii", Mask(1, {2, 1, 1}, 1), {{.shape = {2, 1, 1}}});
  write_image(task_directory / "imagesTr/x.nii", Image(1, {4, 1, 1}, Buffer<float>{1, 2, 3, 4}),
              {{.shape = {4, 1, 1}}});
  EXPECT_ERROR(convert_decathlon_task({}, workspace, task_directory, std::nullopt), "1 channels where 2");
  EXPECT_FALSE(fs::exists(workspace.raw_directory / "Dataset005_Pairs"));

  Bytes bytes = read_file(task_directory / "imagesTr/x.nii");
  std::ranges::copy(as_byte_view(std::array<std::int16_t, 5>{4, 1, 1, 2, 2}), bytes.begin() + 40);
  write_file(task_directory / "imagesTr/x.nii", as_string_view(bytes));
  EXPECT_EQ(convert_decathlon_task({}, workspace, task_directory, std::nullopt), "Dataset005_Pairs");
  EXPECT_THAT(
      read_scan({}, {}, std::array{workspace.raw_directory / "Dataset005_Pairs/imagesTr/x_0001.nii"}, 1)
          .image.values,
      ElementsAre(3, 4));
  EXPECT_ERROR(convert_decathlon_task({}, workspace, task_directory, std::nullopt), "is taken");
}

TEST(Fingerprint, ExcludesIgnoredVoxelsAndWarnsBelowFiveCases) {
  const TemporaryDirectory directory;
  const Workspace workspace = directory.get_workspace();
  write_phantom_dataset(workspace.raw_directory / kPhantomDatasetName,
                        {.case_count = 3, .test_case_count = 0, .use_ignore_label = true});
  const LoggingContext context;
  extract_fingerprint(context, workspace, kPhantomDatasetName, {});
  EXPECT_THAT(context.log_text, HasSubstr("too few for five folds; train fold \"all\""));
  // The ignored slices are mostly background, with intensities of at most 70, which would lower the minimum.
  EXPECT_GE(Fingerprint::read(workspace.preprocessed_directory / kPhantomDatasetName / kFingerprintFile)
                .intensities[0]
                .min,
            100);
}

}  // namespace
}  // namespace nnunet
