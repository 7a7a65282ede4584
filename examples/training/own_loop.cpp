// A custom training loop with a triangular learning rate, on the library's data loaders and network.
// usage: example_own_loop DATASET CONFIGURATION STEPS MODEL_DIRECTORY [KEY=VALUE...]
#include <nnunet/training.h>

#include <cmath>
#include <cstdio>

int main(int argc, char** argv) try {
  if (argc < 5)
    throw std::invalid_argument(
        "usage: example_own_loop DATASET CONFIGURATION STEPS MODEL_DIRECTORY [KEY=VALUE...]");
  nnunet::training::Options options;
  options.dataset = argv[1];
  options.configuration = argv[2];
  options.recipe_overrides.assign(argv + 5, argv + argc);
  nnunet::training::Trainer trainer(options);

  const int step_count = std::stoi(argv[3]);
  for (int step = 0; step < step_count; ++step) {
    const double learning_rate = 0.02 * (1 - std::abs(2 * (step + 0.5) / step_count - 1));
    trainer.run_training_step(trainer.get_next_training_batch(), learning_rate);
  }
  std::printf("validation loss %.3f\n",
              trainer.run_validation_step(trainer.get_next_validation_batch()).loss);
  trainer.save_model(argv[4]);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
