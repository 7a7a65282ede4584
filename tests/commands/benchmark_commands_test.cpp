// Tests the benchmark trainers, nnunet_benchmark, nnunet_sweep, nnunet_report and the example programs.
#include "commands/shell.h"

namespace nnunet {
namespace {

using testing::AllOf;
using testing::HasSubstr;

class BenchmarkCommands : public Shell {
 protected:
  BenchmarkCommands() {
    write_file(directory / "narrow.yaml", "base_features: 4\n2d: {max_features: 8}\n3d: {max_features: 8}\n");
    write_file(directory / "Phantoms.yaml",
               "dataset: 1\nshape: [8, 16, 16]\ncases: 10\nplanner: narrow.yaml\npublished: {Abacus: [1.5, "
               "2.5, 3.5]}\n");
  }

  std::string read_file_text(const fs::path& file) const {
    return std::string(as_string_view(read_file(directory / file)));
  }

  fs::path results_directory = directory.get_workspace().results_directory / kPhantomDatasetName;
};

TEST_F(BenchmarkCommands, BenchmarkTrainersMergeResultsAndSaveNoCheckpoint) {
  prepare_phantoms(directory.get_workspace(), {.case_count = 5, .shape = {8, 16, 16}});
  const std::string short_training_flags = " --iterations 3 --val_iterations 1";
  ASSERT_COMMAND_SUCCEEDS("nnunet_train 3d_fullres nnUNetTrainerV2_5epochs 1 0 --threads 1" +
                          short_training_flags);
  ASSERT_COMMAND_SUCCEEDS("nnunet_train 1 3d_fullres 0 -tr nnUNetTrainerBenchmark_5epochs --threads 2" +
                          short_training_flags);
  EXPECT_THAT(output, AllOf(HasSubstr("Epoch 4"), HasSubstr("The bottleneck is the ")));
  const fs::path fold_directory =
      results_directory / "nnUNetTrainerBenchmark_5epochs__nnUNetPlans__3d_fullres/fold_0";
  const Json merged_results = read_json(fold_directory / "benchmark_result.json");
  EXPECT_EQ(merged_results.size(), 2);
  std::istringstream lines(read_file_text(fold_directory / "metrics.jsonl"));
  double fastest_epoch_seconds = INFINITY;
  for (std::string line; std::getline(lines, line);)
    fastest_epoch_seconds = std::min<double>(fastest_epoch_seconds, parse_json(line)["seconds"]);
  EXPECT_EQ(merged_results.back()["fastest_epoch"], fastest_epoch_seconds);
  EXPECT_THAT(list_directory(fold_directory),
              testing::Each(testing::Not(testing::AnyOf(HasSubstr("checkpoint"), HasSubstr("validation")))));

  ASSERT_COMMAND_SUCCEEDS("nnunet_train 1 3d_fullres 0 --epochs 1 --set dummy_data=true" +
                          short_training_flags);
  EXPECT_COMMAND_FAILS("nnunet_predict -i nnUNet_raw/*/imagesTs -o out -d 1 -c 3d_fullres", "no fold of");

  ASSERT_COMMAND_SUCCEEDS(
      "cd nnUNet_preprocessed/* && rm -r nnUNetPlans_* gt_segmentations dataset* splits_final.json && cd "
      "../.. && rm -r nnUNet_raw");
  ASSERT_COMMAND_SUCCEEDS("nnunet_train 2d nnUNetTrainerV2_5epochs_dummyLoad 1 0 -p nnUNetPlansv2.1_bs3x" +
                          short_training_flags);
  EXPECT_TRUE(fs::exists(
      results_directory /
      "nnUNetTrainerBenchmark_5epochs_noDataLoading__nnUNetPlans_bs3x__2d/fold_0/benchmark_result.json"));
}

TEST_F(BenchmarkCommands, StandardTableReportsDataSource) {
  ASSERT_COMMAND_SUCCEEDS("nnunet_benchmark --tasks Phantoms.yaml --short -o table");
  EXPECT_THAT(output, AllOf(HasSubstr("| 2d | phantoms | "), HasSubstr("| dummy | noise | "),
                            HasSubstr("extrapolated"), HasSubstr("v1 on Abacus"), HasSubstr("| 2.5 |"),
                            HasSubstr("does not fit")));
  EXPECT_EQ(read_json(directory / "table/benchmark.json")["entries"].size(), 4);
  prepare_phantoms(directory.get_workspace(), {.case_count = 5, .shape = {8, 16, 16}});
  ASSERT_COMMAND_SUCCEEDS(
      "nnunet_benchmark --tasks Phantoms.yaml Hippocampus --runs large --steps 1 --memory 200M");
  EXPECT_THAT(output, AllOf(HasSubstr("| Phantoms | large | real | "),
                            HasSubstr("| Hippocampus | large | phantoms | out of memory |")));
}

TEST_F(BenchmarkCommands, SweepsResumeAndMerge) {
  const std::string sweep_command =
      "nnunet_sweep --task Phantoms.yaml -device cpu --threads 1 --steps 2 --repeats 2 --dimensions 3 ";
  ASSERT_COMMAND_SUCCEEDS(sweep_command + "-o one --batches 1");
  ASSERT_COMMAND_SUCCEEDS(sweep_command + "-o one --batches 1 2 4096 --memory 100M");
  EXPECT_THAT(output, AllOf(HasSubstr("train_3d_fp32_batch1_devices1: done earlier"),
                            HasSubstr("batch4096_devices1: out of memory")));
  SKIP_WITHOUT_PLUGIN("mpi");
  ASSERT_COMMAND_SUCCEEDS(sweep_command + "-o two --batches 2 -num_gpus 2");
  ASSERT_COMMAND_SUCCEEDS("nnunet_sweep -o all --merge one two");
  const Json merged_results = read_json(directory / "all/sweep.json");
  ASSERT_EQ(merged_results.size(), 8);
  EXPECT_EQ(merged_results[3]["devices"], 2);
  EXPECT_NEAR(merged_results[3]["of_ideal"],
              merged_results[3]["images_per_second"].get<double>() / 2 /
                  merged_results[1]["images_per_second"].get<double>(),
              1e-9);
  EXPECT_THAT(read_file_text("all/scaling_train_3d.svg"), HasSubstr("ideal for"));
  EXPECT_EQ(std::ranges::count(read_file_text("all/sweep.csv"), '\n'), 9);
}

TEST_F(BenchmarkCommands, ReportEscapesHtmlInLabelNames) {
  prepare_phantoms(directory.get_workspace(), {.case_count = 5, .shape = {8, 16, 16}});
  ASSERT_COMMAND_SUCCEEDS("sed -i 's/\"bright\"/\"<script>\"/' nnUNet_*/*/dataset.json");
  ASSERT_COMMAND_SUCCEEDS("nnunet_train 3d_fullres 1 0 --epochs 2 --iterations 2 --val_iterations 1");
  ASSERT_COMMAND_SUCCEEDS(
      "nnunet_report -d 1 -o dataset.html && nnunet_report -d 1 -c 3d_fullres -o model.html");
  EXPECT_THAT(
      read_file_text("dataset.html"),
      AllOf(HasSubstr("<h3>2d</h3>"), HasSubstr("The median of the cases."), HasSubstr("&lt;script&gt;")));
  EXPECT_THAT(read_file_text("model.html"),
              AllOf(HasSubstr("<td>&lt;script&gt;</td>"), HasSubstr("data:image/png;base64,iVBOR"),
                    HasSubstr("validation loss"), testing::Not(HasSubstr("<script"))));
}

TEST_F(BenchmarkCommands, ExampleProgramsTrain) {
  prepare_phantoms(directory.get_workspace(), {.case_count = 5, .shape = {8, 16, 16}});
  ASSERT_COMMAND_SUCCEEDS("example_observer 1 3d_fullres 0 epochs=2 iterations=3 val_iterations=1");
  EXPECT_THAT(output, AllOf(HasSubstr("epoch 1: Dice"), HasSubstr("rank 0 took 6 steps")));
  ASSERT_COMMAND_SUCCEEDS("example_own_loop 1 3d_fullres 100 own_model seed=0");
  EXPECT_THAT(output, HasSubstr("validation loss -0."));
  ASSERT_COMMAND_SUCCEEDS("nnunet_predict -m own_model -i nnUNet_raw/*/imagesTr -o masks");
  EXPECT_EQ(std::ranges::max(read_mask_file(directory / "masks/phantom_000.nii.gz").values), 2);
  EXPECT_COMMAND_FAILS("example_own_loop 1 3d_fullres 1 own_model", "is not an empty directory");
}

TEST_F(BenchmarkCommands, ExampleRegistersTrainsAndPredictsWithNewArchitecture) {
  SKIP_WITHOUT_PLUGIN("libtorch");
  prepare_phantoms(directory.get_workspace(), {.case_count = 5, .shape = {8, 16, 16}});
  ASSERT_COMMAND_SUCCEEDS(
      "example_new_architecture \"$NNUNET_SOURCE/examples/training/convnext_plans.yaml\" 1 "
      "nnUNet_raw/*/imagesTr masks"
      " epochs=2 iterations=60 val_iterations=1 seed=0 optimizer.name=adamw");
  EXPECT_THAT(output,
              HasSubstr("The network runs on LibTorch, because the fast CPU back end lacks group norm"));
  ASSERT_COMMAND_SUCCEEDS("nnunet_evaluate_simple nnUNet_raw/*/labelsTr masks -l 1 2");
  EXPECT_GT(read_json(directory / "masks/summary.json")["foreground_mean"]["Dice"], 0.8);
  EXPECT_COMMAND_FAILS("nnunet_predict -m nnUNet_results/*/*convnext* -i nnUNet_raw/*/imagesTr -o other",
                       "the architecture ConvNeXtUNet is not supported");
}

}  // namespace
}  // namespace nnunet
