#include "benchmark/sweep.h"

#include <numeric>

#include "backends/self_test.h"
#include "base/statistics.h"
#include "base/text.h"
#include "benchmark/task.h"
#include "training/summary.h"

namespace nnunet {
namespace {

// Returns a function that runs one training or inference step on noise and blocks until it completes. The
// function is empty if the step does not fit in memory.
std::function<void()> make_step_function(const Context& context, const ModelDescription& model,
                                         EngineOptions engine, bool is_training, Index batch_size) {
  Recipe recipe = Recipe::load("nnUNetTrainer");
  recipe.batch_size = batch_size * context.communicator->rank_count;
  const TrainingConfig training_config = make_training_config(model, recipe, *context.communicator);
  const BatchConfig batch_config = make_validation_batch_config(model, recipe, *context.communicator);
  std::shared_ptr<TrainingSession> training_session;
  std::shared_ptr<InferenceSession> inference_session;
  std::shared_ptr<BatchLoader> noise_loader;
  engine.prediction_batch_size = batch_size;
  const auto allocate_session = [&] {
    const Buffer<float> weights = make_benchmark_weights(training_config.network);
    std::shared_ptr<InferenceModel> inference_model;
    Index required_bytes = batch_config.get_batch_bytes();
    if (is_training) {
      training_session = make_training_session(engine, training_config, {weights});
      required_bytes += training_session->get_memory_bytes();
    } else {
      inference_model = make_inference_model(engine, training_config.network);
      required_bytes +=
          inference_model->estimate_weight_set_bytes() + inference_model->estimate_session_bytes();
    }
    if (required_bytes > context.memory_budget_bytes) return required_bytes;
    noise_loader = make_dummy_loader(batch_config, model.dataset.labels.label_count,
                                     is_training ? engine.get_device() : Device());
    if (is_training) return required_bytes;
    inference_model->add_weights(weights);
    inference_session = inference_model->make_session();
    inference_session->run(0, noise_loader->get_next_batch().view.images);
    return required_bytes;
  };
  if (!fits_in_memory(context, allocate_session)) return {};
  if (is_training)
    return [=] {
      const double loss =
          training_session->run_training_step(noise_loader->get_next_batch().view, 0.01).get();
      require(std::isfinite(loss), "the training loss on noise is not finite: {}", loss);
    };
  return [=] { inference_session->run(0, noise_loader->get_next_batch().view.images); };
}

Json measure_steps(const Context& context, const std::function<void()>& run_step, const SweepOptions& options,
                   Index batch_size) {
  if (!run_step) return {{"images_per_second", nullptr}};
  for (int i = 0; i < options.warm_up_step_count; ++i) run_step();
  std::vector<std::vector<double>> repeat_step_seconds(options.repeat_count);
  for (std::vector<double>& step_seconds : repeat_step_seconds) {
    for (int i = 0; i < options.step_count; ++i) {
      const Stopwatch stopwatch;
      run_step();
      // This is also a barrier, so the measured time is that of the slowest rank.
      if (context.communicator->all_reduce_or(context.is_cancelled())) throw Cancelled();
      step_seconds.push_back(stopwatch.get_elapsed_seconds());
    }
  }
  return compute_sweep_statistics(repeat_step_seconds, batch_size * context.communicator->rank_count);
}

void validate_sweep_options(const SweepOptions& options) {
  for (const std::string& mode : options.modes)
    require(mode == "train" || mode == "predict", "invalid mode {:?}; expected train or predict", mode);
  for (const int dimension_count : options.dimensions)
    require(dimension_count == 2 || dimension_count == 3, "invalid dimension count {}; expected 2 or 3",
            dimension_count);
  for (const int batch_size : options.batch_sizes)
    require(batch_size >= 1 && batch_size <= 4096, "invalid batch size {}; expected 1 to 4096", batch_size);
  for (const std::string& precision : options.precisions)
    EngineOptions{options.engine.engine, options.engine.device, precision}.validate();
  require(options.warm_up_step_count >= 0 && options.step_count >= 1 && options.repeat_count >= 1,
          "`steps` ({}) and `repeats` ({}) must be at least 1, and `warm_up` ({}) at least 0",
          options.step_count, options.repeat_count, options.warm_up_step_count);
}

}  // namespace

Json compute_sweep_statistics(const std::vector<std::vector<double>>& repeat_step_seconds,
                              Index images_per_step) {
  std::vector<double> throughputs, step_milliseconds;
  for (const std::vector<double>& step_seconds : repeat_step_seconds) {
    throughputs.push_back(static_cast<double>(images_per_step) / compute_nan_mean(step_seconds));
    for (const double duration_seconds : step_seconds) step_milliseconds.push_back(1e3 * duration_seconds);
  }
  const double mean_throughput = compute_nan_mean(throughputs);
  const double squared_deviation_sum =
      std::transform_reduce(throughputs.begin(), throughputs.end(), 0.0, std::plus(),
                            [&](double throughput) { return std::pow(throughput - mean_throughput, 2); });
  return {{"images_per_second", mean_throughput},
          {"variation",
           std::sqrt(squared_deviation_sum / static_cast<double>(throughputs.size() - 1)) / mean_throughput},
          {"mean_ms", compute_nan_mean(step_milliseconds)},
          {"p90_ms", compute_percentile(step_milliseconds, 90)},
          {"p95_ms", compute_percentile(step_milliseconds, 95)},
          {"p99_ms", compute_percentile(step_milliseconds, 99)}};
}

void run_sweep(const Context& context, SweepOptions options) {
  validate_sweep_options(options);
  const Communicator& communicator = *context.communicator;
  const BenchmarkTask task(options.task);
  if (communicator.is_root()) check_sweep_output(options.output_directory, options.overwrite);
  EngineOptions engine = choose_device(context, options.engine, true);
  if (options.precisions.empty())
    options.precisions =
        engine.uses_gpu() ? std::vector<std::string>{"tf32", "fp16"} : std::vector<std::string>{"fp32"};
  double node_count = communicator.local_rank == 0 ? 1 : 0;
  communicator.all_reduce({&node_count, 1});
  std::string device = get_device_description(context, engine);
  communicator.broadcast(device);
  const auto run_measurement = [&](const std::string& mode, int dimension_count, int batch_size) {
    Json result{{"task", task.name},
                {"device", device},
                {"mode", mode},
                {"dimensions", dimension_count},
                {"precision", engine.precision},
                {"batch", batch_size},
                {"nodes", std::lround(node_count)},
                {"devices", communicator.rank_count}};
    const std::string result_name = fmt::format("{}_{}d_{}_batch{}_devices{}", mode, dimension_count,
                                                engine.precision, batch_size, communicator.rank_count);
    const fs::path result_file =
        options.output_directory / "results" /
        fmt::format("{}_{}.json", result_name, compute_digest(result.dump() + task.settings.dump()));
    if (communicator.all_reduce_or(communicator.is_root() && fs::exists(result_file)))
      return context.log("{}: done earlier", result_name);
    const ModelDescription model = task.plan_model(dimension_count == 2 ? "2d" : "3d_fullres");
    result.update(measure_steps(context,
                                make_step_function(context, model, engine, mode == "train", batch_size),
                                options, batch_size));
    if (communicator.is_root()) write_json(result_file, result);
    const Json& throughput = result["images_per_second"];
    context.log(
        "{}: {}", result_name,
        throughput.is_null() ? "out of memory" : fmt::format("{:.4g} images/s", throughput.get<double>()));
  };
  for (const std::string& mode : options.modes) {
    for (const int dimension_count : options.dimensions) {
      for (const std::string& precision : options.precisions) {
        engine.precision = precision;
        for (const int batch_size : options.batch_sizes) run_measurement(mode, dimension_count, batch_size);
      }
    }
  }
  if (communicator.is_root()) summarize_sweeps(context, options.output_directory, {}, options.overwrite);
}

}  // namespace nnunet
