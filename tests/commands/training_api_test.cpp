// Tests the installed training API (nnunet/training.h).
#include <nnunet/training.h>

#include "helpers/helpers.h"

namespace nnunet {
namespace {

using testing::HasSubstr;

class TrainingApi : public testing::Test {
 protected:
  void SetUp() override {
    const Workspace workspace = directory.get_workspace();
    prepare_phantoms(workspace, {.case_count = 5, .shape = {8, 16, 16}});
    options = {.dataset = "1",
               .recipe_overrides = {"seed=1", "epochs=2", "iterations=2", "val_iterations=1"},
               .raw_directory = workspace.raw_directory,
               .preprocessed_directory = workspace.preprocessed_directory,
               .results_directory = workspace.results_directory,
               .device = "cpu"};
  }

  TemporaryDirectory directory;
  training::Options options;
};

TEST_F(TrainingApi, CallerBatchTrainsLikeLoaderBatchAndIsValidated) {
  options.thread_count = 1;
  training::Trainer trainer(options), other_trainer(options);
  for (int step = 0; step < 3; ++step) {
    training::Batch batch = trainer.get_next_training_batch();
    const double expected_loss = trainer.run_training_step(batch, 0.01);
    std::vector labels(batch.labels, batch.labels + batch.sample_count * compute_voxel_count(batch.shape));
    batch.labels = labels.data();
    EXPECT_EQ(other_trainer.run_training_step(batch, 0.01), expected_loss);

    labels[7] = 3;
    EXPECT_THAT([&] { trainer.run_training_step(batch, 0.01); },
                testing::ThrowsMessage<Failure>(HasSubstr("labels from 0 to 3; expected 0 to 2")));
    ++batch.shape[1];
    EXPECT_THAT([&] { trainer.run_validation_step(batch); },
                testing::ThrowsMessage<Failure>(HasSubstr("the batch's images have")));
  }
  EXPECT_EQ(trainer.run_validation_step(trainer.get_next_validation_batch()).class_dice.size(), 2);
}

TEST_F(TrainingApi, CancelsResumesAndReportsErrorCodes) {
  std::atomic<bool> cancel_flag = false;
  options.cancel_flag = &cancel_flag;
  std::vector<int> epochs;
  training::RunOptions run_options{.observers = {{.on_epoch_end = [&](const training::EpochReport& report) {
                                     epochs.push_back(report.epoch);
                                     cancel_flag = report.epoch == 0;
                                   }}}};
  EXPECT_THROW(training::train_folds(options, run_options), Stopped);
  cancel_flag = false;
  run_options.resume = true;
  EXPECT_EQ(Model(training::train_folds(options, run_options), {.device = "cpu"}).outputs().size(), 3);
  EXPECT_THAT(epochs, testing::ElementsAre(0, 1));

  const auto has_code = [](nnunet_error_code code) {
    return testing::Throws<Failure>(testing::Property(&Failure::get_code, code));
  };
  EXPECT_THAT([&] { training::train_folds(options); }, has_code(NNUNET_ERROR_INVALID_INPUT));
  options.memory_budget_bytes = 1000;
  EXPECT_THAT([&] { const training::Trainer trainer(options); }, has_code(NNUNET_ERROR_LIMIT_EXCEEDED));
}

}  // namespace
}  // namespace nnunet
