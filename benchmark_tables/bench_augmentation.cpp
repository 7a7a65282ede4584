// Measures the single-threaded time to produce one augmented batch.
#include "benchmark_model.h"

using namespace nnunet;

int main(int argc, char** argv) {
  Command command(
      "Prints the seconds that one thread takes for an augmented batch of a preprocessed dataset.");
  BenchmarkModelOptions model_options(command);
  double budget_seconds = 5;
  return command.add_option("--seconds", budget_seconds, "how long to go on")
      .run(argc, argv, [&](Context context) {
        const ModelDescription model = model_options.read_model();
        const Recipe recipe = Recipe::load("nnUNetTrainer");
        const CaseStore store(model_options.preprocessed_directory / model.configuration.data_identifier);
        const TrainingSet cases(store, store.list_case_names(), model.dataset.get_channel_count(),
                                model.dataset.labels, {}, context.memory_budget_bytes / 2);
        context.thread_count = 1;
        context.run([&] {
          const auto loader = make_loader(
              context, cases,
              make_training_batch_config(model, recipe, select_mirror_axes({}, model, recipe)), {});
          const Stopwatch stopwatch;
          double batch_count = 0;
          for (; stopwatch.get_elapsed_seconds() < budget_seconds; ++batch_count) loader->get_next_batch();
          context.log("{:.6f}", stopwatch.get_elapsed_seconds() / batch_count);
        });
      });
}
