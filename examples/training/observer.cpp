// Trains as nnunet_train does, with custom observers. It also runs under mpirun.
// usage: example_observer DATASET CONFIGURATION FOLD [KEY=VALUE...]
#include <nnunet/training.h>

#include <cstdio>

namespace training = nnunet::training;

int main(int argc, char** argv) try {
  if (argc < 4)
    throw std::invalid_argument("usage: example_observer DATASET CONFIGURATION FOLD [KEY=VALUE...]");
  const training::ProcessGroup process_group;
  training::Options options;
  options.dataset = argv[1];
  options.configuration = argv[2];
  options.fold = argv[3];
  options.recipe_overrides.assign(argv + 4, argv + argc);
  options.process_group = &process_group;

  training::RunOptions run_options;
  // `observers` are called only on rank 0.
  run_options.observers.emplace_back().on_epoch_end = [](const training::EpochReport& report) {
    std::printf("epoch %d: Dice %.3f\n", report.epoch, report.mean_dice);
  };
  // `per_rank_observers` are called on every rank.
  int step_count = 0;
  run_options.per_rank_observers.emplace_back().on_step = [&](double) { ++step_count; };

  training::train_folds(options, run_options);
  std::printf("rank %d took %d steps\n", process_group.get_rank(), step_count);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
