// Tests training and prediction with several MPI ranks on the CPU.
#include "commands/shell.h"
#include "training/experiment.h"
#include "training/fold_directory.h"

namespace nnunet {
namespace {

using testing::HasSubstr;

class MultiRank : public Shell {
 protected:
  static constexpr const char* kTrainCommand = "nnunet_train 3d_fullres 1 0 -device cpu --val_iterations 2 ";

  void prepare_dataset(bool batch_dice, bool ignore_label = false) {
    prepare_phantoms(directory.get_workspace(),
                     {.case_count = 10, .shape = {8, 16, 16}, .use_ignore_label = ignore_label});
    Json plans = read_json(preprocessed_directory / "nnUNetPlans.json");
    plans["configurations"]["3d_fullres"].update({{"batch_dice", batch_dice}, {"batch_size", 4}});
    write_json(preprocessed_directory / "nnUNetPlans.json", plans);
  }

  fs::path get_fold_path(const std::string& results_name, const std::string& fold = "0") const {
    return directory / results_name / kPhantomDatasetName / ModelName{"3d_fullres"}.get_directory_name() /
           ("fold_" + fold);
  }

  Buffer<float> read_final_weights(const std::string& results_name) const {
    const CheckpointFile file(get_fold_path(results_name) / kFinalCheckpoint);
    return file.read_weights(read_preprocessed_model_description({}, preprocessed_directory, {"3d_fullres"})
                                 .make_network(file.has_batch_norm()));
  }

  // Rounding depends on `rank_count` and can flip the sign of a LeakyReLU input, which changes the derivative
  // by 1 - slope. So slope 0.998 gets a tight tolerance, and the default 0.01 a looser one on three seeds.
  void expect_rank_count_invariance(int rank_count, const std::string& flags) {
    expect_equal_training(rank_count, flags, 0.998, 0, 1e-4);
    for (const int seed : {0, 1, 2}) expect_equal_training(rank_count, flags, 0.01, seed, 2e-3);
  }

  void expect_equal_training(int rank_count, const std::string& flags, double slope, int seed,
                             double tolerance) {
    SCOPED_TRACE(fmt::format("{} ranks, slope {}, seed {}", rank_count, slope, seed));
    Json plans = read_json(preprocessed_directory / "nnUNetPlans.json");
    plans["configurations"]["3d_fullres"]["architecture"]["arch_kwargs"]["nonlin_kwargs"]["negative_slope"] =
        slope;
    write_json(preprocessed_directory / "nnUNetPlans.json", plans);
    for (const auto& [results_name, process_count] : {std::pair{"one", 1}, {"many", rank_count}}) {
      fs::remove_all(directory / results_name);
      ASSERT_COMMAND_SUCCEEDS(fmt::format("nnUNet_results={} {} --epochs 1 --seed {} -num_gpus {} {}",
                                          results_name, kTrainCommand, seed, process_count, flags));
    }
    EXPECT_LT(compute_max_difference(read_final_weights("many"), read_final_weights("one")), tolerance);
    const Json actual = read_json(get_fold_path("many") / "metrics.jsonl"),
               expected = read_json(get_fold_path("one") / "metrics.jsonl");
    for (const char* key : {"train_loss", "val_loss"}) EXPECT_NEAR(actual[key], expected[key], 1e-3) << key;
    EXPECT_NEAR(actual["mean_dice"], expected["mean_dice"], 1e-2);
    EXPECT_EQ(read_json(get_fold_path("many") / "validation/summary.json")["metric_per_case"].size(), 2);
  }

  fs::path preprocessed_directory = directory.get_workspace().preprocessed_directory / kPhantomDatasetName;
};

TEST_F(MultiRank, TrainingMatchesSingleRank) {
  SKIP_WITHOUT_PLUGIN("mpi");
  prepare_dataset(false);
  // With 3 ranks, the batch of 4 is split into shards of unequal size.
  for (const int rank_count : {2, 3}) expect_rank_count_invariance(rank_count, "--iterations 10");
  EXPECT_THAT(output, HasSubstr("on 3 ranks"));
  EXPECT_COMMAND_FAILS(std::string(kTrainCommand) + "-num_gpus 2 --set batch_size=1", "--set batch_size=2");
  EXPECT_COMMAND_FAILS("nnunet_train 3d_fullres 1 0 -num_gpus 2", "0 GPUs are usable");
}

TEST_F(MultiRank, SynchronizesBatchDiceBatchNormAndTopKLoss) {
  SKIP_WITHOUT_PLUGIN("mpi");
  prepare_dataset(true, true);
  expect_rank_count_invariance(3, "--iterations 2 --set batch_norm=true loss.top_k_percent=50");
}

TEST_F(MultiRank, DistributesFoldsAndCasesOverRanks) {
  SKIP_WITHOUT_PLUGIN("mpi");
  prepare_dataset(false);
  ASSERT_COMMAND_SUCCEEDS(
      "nnunet_train 3d_fullres 1 0-2,4 -device cpu -num_gpus 2 --epochs 1 --iterations 2 --val_iterations 1");
  for (const char* fold : {"0", "1", "2", "4"})
    EXPECT_TRUE(fs::exists(get_fold_path("nnUNet_results", fold) / "validation/summary.json"));
  EXPECT_COMMAND_FAILS("nnunet_train 3d_fullres 1 2,3 --epochs 1 --iterations 2 --val_iterations 1",
                       "fold 2: ");
  EXPECT_TRUE(fs::exists(get_fold_path("nnUNet_results", "3") / kFinalCheckpoint));

  const std::string predict_command =
      "nnunet_predict -i nnUNet_raw/*/imagesTs -d 1 -c 3d_fullres -device cpu --threads 1 ";
  ASSERT_COMMAND_SUCCEEDS(predict_command + "-o one");
  ASSERT_COMMAND_SUCCEEDS("echo broken >$(echo nnUNet_raw/*/imagesTs)/a_0000.nii.gz");
  EXPECT_COMMAND_FAILS(predict_command + "-o two -num_gpus 2", "1 of 3 cases failed");
  for (int i = 10; i < 14; ++i) {
    const std::string name = fmt::format("phantom_0{}.nii.gz", i);
    EXPECT_EQ(read_mask_file(directory / "two" / name), read_mask_file(directory / "one" / name));
  }
}

TEST_F(MultiRank, StartsWithoutWarningsInMungeSecurityMode) {
  SKIP_WITHOUT_PLUGIN("mpi");
  prepare_dataset(false);
  ASSERT_COMMAND_SUCCEEDS(
      fmt::format("mpirun --allow-run-as-root --oversubscribe -n 2 env PMIX_SECURITY_MODE=munge,native {} "
                  "--epochs 1 --iterations 1",
                  kTrainCommand));
  EXPECT_THAT(output, HasSubstr("on 2 ranks"));
  EXPECT_THAT(output, testing::Not(HasSubstr("munge")));
}

TEST_F(MultiRank, ResumesToSameWeightsAfterRankCrashOrSigterm) {
  SKIP_WITHOUT_PLUGIN("mpi");
  prepare_dataset(false);
  const std::string train_command =
      std::string(kTrainCommand) +
      "-num_gpus 2 --seed 3 --epochs 12 --iterations 30 --set checkpoint_minutes=0.001";
  const auto make_epoch_wait_command = [](int epoch) {
    return fmt::format(" >log & until grep -qs 'Epoch [{}-9]' log || ! kill -0 $!; do sleep 0.01; done; ",
                       epoch);
  };
  ASSERT_COMMAND_SUCCEEDS("nnUNet_results=whole " + train_command);
  // Kills one rank: the child of nnunet_train is mpirun, whose children are the ranks.
  EXPECT_COMMAND_FAILS(
      train_command + make_epoch_wait_command(1) +
          "set -- $(cat /proc/$!/task/*/children); set -- $(cat /proc/$1/task/*/children); kill "
          "-KILL $2; wait $!",
      "signal 9");
  EXPECT_EQ(run_command("rm log; " + train_command + " --c" + make_epoch_wait_command(3) +
                        "kill -TERM $!; wait $!"),
            75)
      << output;
  ASSERT_COMMAND_SUCCEEDS(train_command + " --c");
  EXPECT_THAT(output, HasSubstr("Resuming at epoch"));
  EXPECT_EQ(read_final_weights("nnUNet_results"), read_final_weights("whole"));
}

}  // namespace
}  // namespace nnunet
