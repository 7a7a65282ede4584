// Measures the time of one forward pass or one training step on the CPU.
#include "backends/engine.h"
#include "benchmark_model.h"

using namespace nnunet;

namespace {

// Calls `function` repeatedly for `budget_seconds`, at least once, and returns the shortest duration.
double measure_min_seconds(double budget_seconds, const std::function<void()>& function) {
  double min_seconds = INFINITY;
  const Stopwatch total_stopwatch;
  while (std::isinf(min_seconds) || total_stopwatch.get_elapsed_seconds() < budget_seconds) {
    const Stopwatch stopwatch;
    function();
    min_seconds = std::min(min_seconds, stopwatch.get_elapsed_seconds());
  }
  return min_seconds;
}

double measure_forward_seconds(const EngineOptions& engine, const TrainingConfig& training_config,
                               std::optional<int> batch_size, double budget_seconds) {
  const Graph& network = training_config.network;
  const auto session = make_inference_session(engine, network, make_benchmark_weights(network));
  const Index patch_count = std::min<Index>(batch_size.value_or(INT_MAX), session->get_batch_size());
  const Buffer<float> values = make_random_values(patch_count * network.nodes[0].get_element_count());
  const TensorView patches(values.data(), patch_count, network.get_input_channel_count(),
                           network.get_patch_size());
  session->run(0, patches);
  return measure_min_seconds(budget_seconds, [&] { session->run(0, patches); }) /
         static_cast<double>(patch_count);
}

double measure_step_seconds(const EngineOptions& engine, const TrainingConfig& training_config,
                            double budget_seconds) {
  const auto session =
      make_training_session(engine, training_config, {make_benchmark_weights(training_config.network)});
  const auto loader = make_noise_loader(engine, training_config);
  const auto run_step = [&] {
    const double loss = session->run_training_step(loader->get_next_batch().view, 0.01).get();
    require(std::isfinite(loss), "the training loss on noise is not finite: {}", loss);
  };
  // Untimed warm-up, as in compare/network_baseline.py: it allocates the activations and the momentum buffer.
  run_step();
  return measure_min_seconds(budget_seconds, run_step);
}

}  // namespace

int main(int argc, char** argv) {
  Command command("Prints the seconds for one patch's forward pass, or for one training step.");
  BenchmarkModelOptions model_options(command);
  EngineOptions engine{.device = "cpu"};
  bool is_training = false;
  double budget_seconds = 3;
  return command.add_option("--train", is_training, "time a training step with its loss and optimiser")
      .add_option("--engine", engine.engine, "fast or plain")
      .add_option("--precision", engine.precision, "as for nnunet_train")
      .add_option("--seconds", budget_seconds, "how long to repeat")
      .run(argc, argv, [&](const Context& context) {
        const TrainingConfig training_config = model_options.read_training_config();
        context.log("{:.5f}", is_training
                                  ? measure_step_seconds(engine, training_config, budget_seconds)
                                  : measure_forward_seconds(engine, training_config, model_options.batch_size,
                                                            budget_seconds));
      });
}
