#include "dataset/splits.h"
#include "helpers/helpers.h"
#include "planning/planner.h"
#include "planning/presets.h"
#include "planning/recipe.h"

namespace nnunet {
namespace {

using testing::ElementsAre;

// Expects equal JSON values, ignoring key order and with a relative tolerance of 1e-12 for numbers.
void expect_json_near(const Json& actual, const Json& expected, const std::string& json_path) {
  if (expected.is_number() && actual.is_number()) {
    EXPECT_NEAR(actual.get<double>(), expected.get<double>(), 1e-12 * std::abs(expected.get<double>()))
        << json_path;
  } else if (!expected.is_structured() || actual.type() != expected.type() ||
             actual.size() != expected.size()) {
    EXPECT_EQ(actual.dump(), expected.dump()) << json_path;
  } else {
    for (const auto& [key, value] : expected.items()) {
      expect_json_near(expected.is_array() ? actual[std::stoul(key)] : get_json_member(actual, key), value,
                       fmt::format("{}/{}", json_path, key));
    }
  }
}

void expect_plans_match_nnunet(const fs::path& directory, const std::string& planner) {
  const Json actual = make_plans("Dataset001_Any", DatasetDescription::read(directory / "dataset.json"),
                                 Fingerprint::read(directory / kFingerprintFile), {planner});
  Json expected = read_json(directory / (actual["plans_name"].get<std::string>() + ".json"));
  for (const char* custom_configuration : {"2d_small", "3d_small"})
    expected["configurations"].erase(custom_configuration);
  for (const char* key : {"dataset_name", "image_reader_writer"}) expected[key] = actual[key];
  expect_json_near(actual, expected, directory.string());
}

TEST(Planner, MatchesNnUNetOnEveryFingerprint) {
  SKIP_WITHOUT_TEST_DATA();
  int checked_count = 0;
  for (const auto& entry : fs::directory_iterator(get_test_data_directory() / "planner")) {
    if (!entry.is_directory()) continue;
    for (const char* planner :
         {"ExperimentPlanner", "nnUNetPlannerResEncM", "nnUNetPlannerResEncL", "nnUNetPlannerResEncXL"}) {
      expect_plans_match_nnunet(entry.path(), planner);
    }
    ++checked_count;
  }
  EXPECT_GE(checked_count, 22);
}

TEST(Planner, MatchesNnUNetPlansAndSplitsOnRealDatasets) {
  SKIP_WITHOUT_TEST_DATA();
  for (const char* name :
       {"Dataset004_Hippocampus", "Dataset501_OpenKBP", "Dataset502_Axons", "Dataset503_ThickSlice"}) {
    const fs::path directory = get_test_data_directory() / "reference" / name / "preprocessed";
    expect_plans_match_nnunet(directory, "ExperimentPlanner");
    const std::vector<Split> splits = read_splits(directory / "splits_final.json");
    std::vector<std::string> cases = splits[0].validation;
    cases.append_range(splits[0].train);
    EXPECT_EQ(make_five_fold_splits(cases), splits) << name;
  }
}

Json make_large_ct_plans(const PlannerOptions& options = {}) {
  const DatasetDescription description(parse_json(
      R"({"channel_names": {"0": "CT"}, "labels": {"background": 0, "a": 1}, "file_ending": ".nii.gz"})"));
  return make_plans("Dataset001_Any", description,
                    {std::vector(50, Spacing{1, 1, 1}), std::vector(50, Shape{400, 400, 400}), {{}}},
                    options);
}

TEST(Planner, AppliesMemorySpacingAndNameOptions) {
  const Plans default_plans(make_large_ct_plans(), ""),
      low_memory_plans(make_large_ct_plans({.gpu_memory_gb = 2}), "");
  EXPECT_THAT(default_plans.get_configuration_names(),
              ElementsAre("2d", "3d_lowres", "3d_fullres", "3d_cascade_fullres"));
  EXPECT_LT(compute_voxel_count(low_memory_plans.get_configuration("3d_fullres").patch_size),
            compute_voxel_count(default_plans.get_configuration("3d_fullres").patch_size) / 2);
  const Plans custom_plans(
      make_large_ct_plans(
          {.planner = "nnUNetPlannerResEncM", .target_spacing = {2, 5, 2}, .plans_name = "own"}),
      "");
  EXPECT_THAT(custom_plans.get_configuration("3d_fullres").spacing, ElementsAre(5, 2, 2));
  EXPECT_EQ(custom_plans.get_configuration("3d_fullres").data_identifier, "own_3d_fullres");
  EXPECT_ERROR(make_large_ct_plans({.gpu_memory_gb = 1e-9}), "no network fits");
}

TEST(Planner, PlansOnly2dIfOneAxisHasLengthOne) {
  const DatasetDescription description(Json{{"labels", {{"background", 0}, {"a", 1}}},
                                            {"channel_names", {{"0", "MRI"}}},
                                            {"file_ending", ".nii.gz"}});
  const Plans plans(
      make_plans("Dataset001_Any", description,
                 {std::vector(5, Spacing{3, 1, 1}), std::vector(5, Shape{64, 1, 96}), {{}}}, {}),
      "");
  EXPECT_THAT(plans.get_configuration_names(), ElementsAre("2d"));
  EXPECT_THAT(plans.transpose.source_axes, ElementsAre(1, 0, 2));
}

TEST(Planner, EveryPresetGeneratesValidPlans) {
  for (const std::string& planner : list_preset_names("planners")) {
    const Configuration configuration =
        Plans(make_large_ct_plans({planner}), planner).get_configuration("3d_fullres");
    EXPECT_EQ(configuration.image_resampling.is_enabled, !planner.ends_with("noResampling")) << planner;
    EXPECT_EQ(configuration.image_resampling.order == 1,
              planner.contains("torchres") || planner.contains("noResampling"))
        << planner;
  }
}

TEST(Plans, BuildsArchitectureFromLegacyKeys) {
  Json json = make_large_ct_plans();
  Json& configuration = json["configurations"]["3d_fullres"];
  const Json architecture = configuration["architecture"], &arguments = architecture["arch_kwargs"];
  configuration.erase("architecture");
  configuration.update({{"UNet_class_name", "PlainConvUNet"},
                        {"UNet_base_num_features", 32},
                        {"unet_max_num_features", 320},
                        {"conv_kernel_sizes", arguments["kernel_sizes"]},
                        {"pool_op_kernel_sizes", arguments["strides"]},
                        {"n_conv_per_stage_encoder", arguments["n_conv_per_stage"]},
                        {"n_conv_per_stage_decoder", arguments["n_conv_per_stage_decoder"]}});
  EXPECT_EQ(to_json(Plans(json, "").get_configuration("3d_cascade_fullres").architecture), architecture);
}

TEST(Plans, RejectsUnsupportedOrInvalidConfiguration) {
  const auto parse_patched_configuration = [](const std::string& patch) {
    Json json = make_large_ct_plans();
    json["configurations"]["2d"].merge_patch(parse_json(patch));
    Plans(json, "plans.json").get_configuration("2d");
  };
  EXPECT_ERROR(parse_patched_configuration(R"({"architecture": {"network_class_name": "x.Primus"}})"),
               "Primus is not supported");
  EXPECT_ERROR(parse_patched_configuration(
                   R"({"architecture": {"arch_kwargs": {"dropout_op": "torch.nn.Dropout2d"}}})"),
               "dropout_op");
  EXPECT_ERROR(parse_patched_configuration(R"({"resampling_fn_data": "mine"})"), "mine is not supported");
  EXPECT_ERROR(parse_patched_configuration(R"({"patch_size": [100, 100]})"), "divisible");
  EXPECT_ERROR(parse_patched_configuration(R"({"data_identifier": "../elsewhere"})"), "cannot be used");
  EXPECT_ERROR(parse_patched_configuration(R"({"inherits_from": "2d"})"), "\"inherits_from\" is cyclic");
}

TEST(Plans, AppliesOverlayToBasePlans) {
  const TemporaryDirectory directory;
  write_json(directory / "nnUNetPlans.json", make_large_ct_plans());
  for (const char* name : {"nnUNetPlans_bs3x", "nnUNetPlansv2.1_bs3x"})
    EXPECT_EQ(Plans::find(directory.get_path(), name).get_configuration("3d_cascade_fullres").batch_size, 6);
  write_file(directory / "mine.YAML", "configurations:\n  big: {inherits_from: 3d_fullres, batch_size: 7}\n");
  const Plans plans = Plans::find(directory.get_path(), (directory / "mine.YAML").string());
  EXPECT_EQ(plans.name, "mine");
  EXPECT_EQ(plans.get_configuration("big").batch_size, 7);
  write_file(directory / "mine.yaml", "configurations:\n  2d: {batchsize: 7}\n");
  EXPECT_ERROR(Plans::find(directory.get_path(), (directory / "mine.yaml").string()),
               "did you mean batch_size?");
}

TEST(Recipe, ParsesEpochCountFromNameAndAppliesOverrides) {
  EXPECT_EQ(Recipe::load("nnUNetTrainer_1epoch").epochs, 1);
  EXPECT_EQ(Recipe::load("nnUNetTrainerV2").json, Recipe::load("nnUNetTrainer").json);
  const Recipe recipe = Recipe::load("nnUNetTrainer_123epochs_NoMirroring",
                                     std::array<std::string, 1>{"optimizer.learning_rate=1e-3"});
  EXPECT_EQ(recipe.epochs, 123);
  EXPECT_TRUE(recipe.mirror_axes.empty());
  EXPECT_EQ(recipe.optimizer.learning_rate, 1e-3);
  EXPECT_ERROR(Recipe::load("nnUNetTrainer", std::array<std::string, 1>{"epoch=3"}), "did you mean epochs?");
  EXPECT_ERROR(Recipe::load("nnUNetTrainer", std::array<std::string, 1>{"epochs=0"}), "must be from 1");
  EXPECT_ERROR(Recipe::load("nnUNetTrainerNoDa"), "did you mean nnUNetTrainerNoDA?");
}

TEST(Yaml, ParsesScalarsAndRejectsAmbiguousDocuments) {
  EXPECT_EQ(parse_yaml("a: 010\nb: '1'\nc: 1e-3\nd: no").dump(), R"({"a":10,"b":"1","c":0.001,"d":false})");
  EXPECT_ERROR(parse_yaml("a: 1\na: 2"), "line 2");
  EXPECT_ERROR(parse_yaml("a: 1\n---\na: 2"), "2 YAML documents");
  EXPECT_ERROR(parse_yaml("{a: 1}\n, b"), "line 2, column 1");
  EXPECT_ERROR(parse_yaml("a: &x [*x]"), "nested too deeply");
}

}  // namespace
}  // namespace nnunet
