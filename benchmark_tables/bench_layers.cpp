// Measures each layer's time on the CPU engine, and its fraction of the machine's peak FLOP/s.
#include <fmt/ranges.h>

#include "backends/cpu/executor.h"
#include "backends/cpu/kernels/peak.h"
#include "benchmark_model.h"

using namespace nnunet;

namespace {

constexpr std::array kMethodNames{"winograd", "direct", "oneDNN", "oneDNN-bf16"};
constexpr std::array<std::string_view, 4> kOperations{"forward", "data gradient", "weight gradient", "pack"};

using LayerTimes = std::vector<std::array<double, kOperations.size()>>;

LayerTimes measure_layer_times(const CpuProgram& program, const TrainingConfig& training_config,
                               bool is_training, int repeat_count) {
  const Buffer<float> weights = make_benchmark_weights(training_config.network);
  const Buffer<float> images =
      make_random_values(training_config.batch_size * training_config.network.nodes[0].get_element_count());
  Buffer<float> gradient(weights.size());
  const std::vector<LayerWeights> packed_weights = program.pack_all_weights(weights.data());
  LayerTimes min_times, latest_times;
  CpuExecutor executor(program);
  executor.on_timing = [&](int layer_index, std::string_view operation, double seconds) {
    if (std::ranges::contains(kOperations, operation))
      latest_times[layer_index][std::ranges::find(kOperations, operation) - kOperations.begin()] += seconds;
  };
  for (int repeat = 0; repeat < repeat_count; ++repeat) {
    latest_times.assign(packed_weights.size(), {});
    if (is_training) {
      executor.forward(images.data(), weights.data(), training_config.make_drop_path_sampler(repeat));
      executor.backward(weights.data(), gradient);
    } else {
      executor.forward(images.data(), training_config.batch_size, packed_weights);
    }
    if (min_times.empty()) min_times = latest_times;
    for (std::size_t i = 0; i < min_times.size(); ++i)
      std::ranges::transform(min_times[i], latest_times[i], min_times[i].begin(), std::ranges::min);
  }
  return min_times;
}

void print_table(const Context& context, const CpuProgram& program, const LayerTimes& times,
                 bool is_training) {
  const double peak_flops = measure_peak_flops();
  const std::size_t column_count = is_training ? kOperations.size() : 1;
  context.log(
      "Measured peak: {:.0f} GFLOP/s. Shares count the FLOPs of direct convolution, so Winograd can reach "
      "400%.\n",
      peak_flops / 1e9);
  context.log("| layer | size | channels | method | {} ms |\n|{}",
              fmt::join(std::span(kOperations).first(column_count), " ms | "),
              fmt::join(std::vector<std::string>(column_count + 4, "---|"), ""));
  std::vector<double> total_milliseconds(column_count);
  for (int i = 0; i < std::ssize(times); ++i) {
    const Layer& layer = program.graph.layers[i];
    const Convolution& convolution = program.convolutions[i];
    if (times[i][0] == 0) continue;
    std::string cells;
    for (std::size_t c = 0; c < column_count; ++c) {
      const bool has_flop_rate = layer.has_convolution() && c < 3 && times[i][c] > 0;
      cells += fmt::format(" {:7.2f} {:>6} |", 1e3 * times[i][c],
                           has_flop_rate ? fmt::format("({:.0f}%)", 100 * convolution.get_flop_count() /
                                                                        times[i][c] / peak_flops)
                                         : "");
      total_milliseconds[c] += 1e3 * times[i][c];
    }
    context.log("| {:32} | {:11} | {:3} to {:3} | {:8} |{}", layer.name,
                fmt::format("{}", fmt::join(layer.shape, "x")),
                program.graph.layers[layer.inputs[0]].channel_count *
                    (layer.has_convolution() ? std::ssize(layer.inputs) : 1),
                layer.channel_count,
                layer.has_convolution() ? kMethodNames[static_cast<int>(convolution.method)] : "", cells);
  }
  context.log("| total | | | | {:.1f} |", fmt::join(total_milliseconds, " | "));
}

}  // namespace

int main(int argc, char** argv) {
  Command command("Prints each layer's time and its share of this machine's peak, as a Markdown table.");
  BenchmarkModelOptions model_options(command);
  std::string forced_method_name;
  bool is_training = false;
  int repeat_count = 4;
  return command.add_option("--train", is_training, "time the backward pass too")
      .add_option("--method", forced_method_name,
                  "use winograd, direct, oneDNN or oneDNN-bf16 wherever it can be")
      .add_option("--repeats", repeat_count, "passes, of which each layer's fastest counts")
      .run(argc, argv, [&](const Context& context) {
        if (!is_training && !model_options.batch_size) model_options.batch_size = 1;
        const TrainingConfig training_config = model_options.read_training_config();
        const auto method_index = std::ranges::find(kMethodNames, forced_method_name) - kMethodNames.begin();
        require(forced_method_name.empty() || method_index < std::ssize(kMethodNames),
                "unknown --method {:?}; expected winograd, direct, oneDNN or oneDNN-bf16",
                forced_method_name);
        const auto select_method = [&](const Convolution& convolution) {
          const auto requested_method = static_cast<Method>(forced_method_name.empty() ? 0 : method_index);
          return !forced_method_name.empty() && is_method_supported(requested_method, convolution)
                     ? requested_method
                     : choose_method(convolution, false);
        };
        const CpuProgram program(
            training_config.network,
            {.batch_size = training_config.batch_size,
             .output_count = is_training ? training_config.head_weights.size() : 1,
             .is_trained = is_training ? training_config.find_trained_parameters() : std::vector<bool>(),
             .select_method = select_method});
        print_table(context, program,
                    measure_layer_times(program, training_config, is_training, std::max(repeat_count, 1)),
                    is_training);
      });
}
