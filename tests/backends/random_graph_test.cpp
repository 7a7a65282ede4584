// Tests the fast back ends on random graphs of their fused patterns, which are not U-Nets.
#include "backends/examples.h"
#include "helpers/test_graphs.h"

namespace nnunet {
namespace {

// Each operation takes the latest value, and some also take earlier values of the same shape.
Graph make_random_graph(Random& random, Index class_count) {
  return build_test_graph(
      1 + random.uniform_int(3), {4, 8, 12}, [&](GraphBuilder& builder, const Value& input) {
        const auto sample_channel_count = [&] {
          return std::array<Index, 3>{4, 8, 20}[random.uniform_int(3)];
        };
        const auto add_convolution = [&](const Value& source, Index channel_count,
                                         const Shape& stride = {1, 1, 1}) {
          const Shape kernel =
              std::array<Shape, 4>{{{1, 1, 1}, {1, 3, 3}, {3, 3, 3}, {3, 1, 5}}}[random.uniform_int(4)];
          const Value value = builder.add_convolution("convolution", source, channel_count,
                                                      {kernel, stride, 1, random.bernoulli(0.5)});
          if (random.bernoulli(0.3)) return value;
          const Value normalized = random.bernoulli(0.3) ? builder.add_batch_norm("norm", value)
                                                         : builder.add_instance_norm("norm", value);
          return random.bernoulli(0.7) ? builder.add_leaky_relu(normalized) : normalized;
        };
        std::vector values{add_convolution(input, sample_channel_count()),
                           add_convolution(input, sample_channel_count())};
        for (int i = 0; i < 10; ++i) {
          const Value latest = values.back();
          std::vector<Value> peers{latest};
          for (const Value& value : std::span(values).first(values.size() - 1)) {
            if (value.shape == latest.shape && peers.size() < 3 && random.bernoulli(0.5))
              peers.push_back(value);
          }
          const Index choice = random.uniform_int(4);
          if (choice == 0 && latest.shape == input.shape) {
            values.push_back(
                random.bernoulli(0.5)
                    ? builder.add_average_pool("pool", latest, {1, 2, 2})
                    : add_convolution(peers.size() > 1 ? builder.add_concatenation(peers) : latest,
                                      sample_channel_count(), {1, 2, 2}));
          } else if (choice == 0) {
            values.push_back(builder.add_transposed_convolution("up", latest, sample_channel_count(),
                                                                {1, 2, 2}, random.bernoulli(0.5)));
          } else if (choice == 1) {
            const Value other = peers.back().channel_count == latest.channel_count
                                    ? peers.back()
                                    : add_convolution(peers.back(), latest.channel_count);
            const Value sum = builder.add_sum("sum", latest, other);
            values.push_back(random.bernoulli(0.5) ? builder.add_leaky_relu(sum) : sum);
          } else {
            values.push_back(add_convolution(peers.size() > 1 ? builder.add_concatenation(peers) : latest,
                                             sample_channel_count()));
          }
        }
        Value features = values.back();
        if (features.shape != input.shape)
          features = builder.add_transposed_convolution("up", features, 8, {1, 2, 2});
        builder.add_output(builder.add_linear("head",
                                              builder.add_leaky_relu(builder.add_instance_norm(
                                                  "norm", builder.add_linear("linear", features, 8))),
                                              class_count));
        builder.add_output(
            builder.add_convolution("auxiliary head", values[1 + random.uniform_int(10)], class_count));
      });
}

// Skips graphs that `backend` lacks. Odd trials freeze a prefix of the parameters, and others at random.
TrainingConfig make_supported_config(const Backend& backend, int trial) {
  Random random{static_cast<std::uint64_t>(trial)};
  const Loss loss{{}, parse_label_scheme(kLabelSchemes[0])};
  TrainingConfig config{{}, 2, loss, {0.7, 0.3}};
  do {
    config.network = make_random_graph(random, loss.labels.get_output_channel_count());
  } while (!backend.find_unsupported_operation(config.network).empty());
  const Index frozen_count = random.uniform_int(std::ssize(config.network.parameters) / 2);
  for (Index i = 0; trial % 2 == 1 && i < std::ssize(config.network.parameters); ++i)
    config.learning_rate_factors.push_back(i < frozen_count || random.bernoulli(0.2) ? 0 : 1);
  // As in expect_engines_agree, this slope makes the rounding of a pre-activation near 0 negligible.
  set_negative_slope(config.network, 0.998);
  return config;
}

void expect_same_results(const EngineOptions& options, const EngineOptions& oracle_options,
                         const TrainingConfig& config) {
  const TrainingExample example(config);
  EXPECT_LT(compute_relative_error(example.compute_logits(options, config.network),
                                   example.compute_logits(oracle_options, config.network)),
            1e-4);
  const auto [gradient_error, weight_error] = measure_step_errors(options, oracle_options, config, example);
  EXPECT_LT(gradient_error, 1e-4);
  EXPECT_LT(weight_error, 1e-5);
}

class RandomGraph : public testing::TestWithParam<int> {};

TEST_P(RandomGraph, CpuMatchesLibTorch) {
  SKIP_WITHOUT_PLUGIN("libtorch");
  for (int i = 0; i < 5; ++i) {
    SCOPED_TRACE(i);
    expect_same_results({.device = "cpu"}, {.engine = "plain"},
                        make_supported_config(get_cpu_backend(), 5 * GetParam() + i));
  }
}

TEST_P(RandomGraph, GpuMatchesCpu) {
  SKIP_WITHOUT_GPU();
  expect_same_results({.device = "cuda", .precision = "fp32"}, {.device = "cpu"},
                      make_supported_config(*get_cuda_backend(), GetParam()));
}

INSTANTIATE_TEST_SUITE_P(Backend, RandomGraph, testing::Range(0, 8));

}  // namespace
}  // namespace nnunet
