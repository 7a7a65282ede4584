// Random networks and batches for the tests of the engines.
#pragma once

#include <numeric>

#include "architectures/registry.h"
#include "backends/engine.h"
#include "helpers/helpers.h"
#include "planning/recipe.h"

namespace nnunet {

inline constexpr std::array kLabelSchemes{
    R"({"labels": {"background": 0, "a": 1, "b": 2}})",
    R"({"labels": {"background": 0, "a": 1, "ignore": 2}})",
    R"({"labels": {"background": 0, "a": [1, 2], "b": 2}, "regions_class_order": [1, 2]})",
    R"({"labels": {"background": 0, "a": [1, 2], "b": 2, "ignore": 3}, "regions_class_order": [1, 2]})"};

// Returns a small network whose architecture, labels, shape and channel counts vary with `trial`. If
// `class_count` is not 0, it replaces the number of output channels.
inline TrainingConfig make_random_config(int trial, Index class_count = 0) {
  Random random{static_cast<std::uint64_t>(trial)};
  const bool is_2d = trial % 3 == 2;
  const Index kernel_depth = is_2d ? 1 : 3;
  const auto sample_feature_count = [&] {
    return std::array<Index, 4>{4, 12, 32, 40}[random.uniform_int(4)];
  };
  Architecture architecture{.class_name = trial % 2 == 1 ? kResidualUNet : kPlainUNet,
                            .dimension_count = is_2d ? 2 : 3,
                            .norm_type = trial % 5 == 4 ? NormType::batch : NormType::instance};
  architecture.stages = {
      {sample_feature_count(), {trial % 4 == 0 ? 1 : kernel_depth, 3, 3}, {1, 1, 1}, 2, 1 + trial % 2},
      {sample_feature_count(), {kernel_depth, 3, 3}, {1, 2, 2}, 2, 1},
      {sample_feature_count(), {kernel_depth, 3, 3}, {is_2d ? 1 : 2, 2, 1}, 1}};
  const Loss loss{{}, parse_label_scheme(kLabelSchemes[trial / 2 % 4]), trial % 3 == 0};
  const Shape patch_size{is_2d ? 1 : 2 * (1 + random.uniform_int(3)), 4 * (3 + random.uniform_int(3)),
                         2 * (5 + random.uniform_int(6))};
  return {build_network(architecture, 1 + trial % 3,
                        class_count > 0 ? class_count : loss.labels.get_output_channel_count(), patch_size),
          1 + random.uniform_int(3),
          loss,
          {0.7, 0.3}};
}

inline void set_negative_slope(Graph& network, double negative_slope) {
  for (Node& node : network.nodes) node.negative_slope = negative_slope;
}

struct TrainingExample {
  Buffer<float> weights, images;
  Buffer<Label> labels;
  Index batch_size;
  Shape patch_size;

  explicit TrainingExample(const TrainingConfig& config, std::uint64_t seed = 7)
      : weights(config.network.make_initial_weights(1)),
        labels(config.batch_size * compute_voxel_count(config.get_patch_size())),
        batch_size(config.batch_size),
        patch_size(config.get_patch_size()) {
    Random random{seed};
    for (const Parameter& parameter : config.network.parameters) {
      if (parameter.initializer != Parameter::Initializer::constant) continue;
      for (float& value : std::span(weights).subspan(parameter.offset, parameter.size))
        value += static_cast<float>(random.uniform(0.1, 0.6));
    }
    images = make_random_floats(std::ssize(labels) * config.network.get_input_channel_count(), random);
    for (Label& label : labels)
      label = static_cast<Label>(random.uniform_int(std::ssize(config.loss.labels.declared_values)));
  }

  BatchView get_view() const {
    return {{images.data(), batch_size, std::ssize(images) / std::ssize(labels), patch_size},
            {labels.data(), batch_size, 1, patch_size}};
  }
  Buffer<float> compute_logits(EngineOptions options, const Graph& network) const {
    options.prediction_batch_size = batch_size;
    return {std::from_range, make_inference_session(options, network, weights)
                                 ->run(0, get_view().images)
                                 .get_host_values<float>()};
  }
  double run_step(TrainingSession& session) const {
    return session.run_training_step(get_view(), 0.01).get();
  }
};

// Compares two training steps and a validation step. Returns the maximum relative errors of the gradient and
// of the updated weights.
inline std::pair<double, double> measure_step_errors(const EngineOptions& tested_options,
                                                     const EngineOptions& oracle_options,
                                                     const TrainingConfig& config,
                                                     const TrainingExample& example) {
  const auto session = make_training_session(tested_options, config, {example.weights});

  std::pair<double, double> max_errors;
  for (int step = 0; step < 2; ++step) {
    const auto oracle_session = make_training_session(oracle_options, config, session->get_state());
    EXPECT_NEAR(example.run_step(*session), example.run_step(*oracle_session), 1e-5);
    const double gradient_error =
                     compute_relative_error(session->get_gradient(), oracle_session->get_gradient()),
                 weight_error = compute_relative_error(session->get_state().weights,
                                                       oracle_session->get_state().weights);
    EXPECT_FALSE(std::isnan(gradient_error + weight_error));  // std::max would ignore a NaN
    max_errors = {std::max(max_errors.first, gradient_error), std::max(max_errors.second, weight_error)};
  }
  const ValidationMetrics actual = session->run_validation_step(example.get_view()).get(),
                          expected = make_training_session(oracle_options, config, session->get_state())
                                         ->run_validation_step(example.get_view())
                                         .get();
  EXPECT_NEAR(actual.loss, expected.loss, 1e-5);
  EXPECT_EQ(actual.overlaps.size(), config.loss.labels.targets.size());
  for (std::size_t i = 0; i < actual.overlaps.size(); ++i) {
    for (const auto count : {&OverlapCounts::true_positive_count, &OverlapCounts::false_positive_count,
                             &OverlapCounts::false_negative_count})
      EXPECT_LE(std::abs(actual.overlaps[i].*count - expected.overlaps.at(i).*count), 1);
  }
  const Index slice_index = config.batch_size * config.get_patch_size()[0] / 2;
  EXPECT_LT(compute_relative_error(session->compute_slice_logits(example.get_view(), slice_index),
                                   make_training_session(oracle_options, config, session->get_state())
                                       ->compute_slice_logits(example.get_view(), slice_index)),
            1e-4);
  return max_errors;
}

// The leaky ReLU's derivative differs by 1 - slope where the two engines round a pre-activation to opposite
// sides of 0. With a slope of 0.998 that difference is negligible and the tolerance is tight, yet a missing
// derivative would still exceed it. With the default slope, every seed must meet a looser tolerance that
// allows for a few such values.
inline void expect_engines_agree(const EngineOptions& tested_options, const EngineOptions& oracle_options,
                                 const TrainingConfig& config) {
  TrainingConfig near_linear_config = config;
  set_negative_slope(near_linear_config.network, 0.998);
  const auto [gradient_error, weight_error] =
      measure_step_errors(tested_options, oracle_options, near_linear_config, TrainingExample(config));
  EXPECT_LT(gradient_error, 1e-4);
  EXPECT_LT(weight_error, 1e-5);
  for (const std::uint64_t seed : {7, 8, 9}) {
    const auto errors =
        measure_step_errors(tested_options, oracle_options, config, TrainingExample(config, seed));
    EXPECT_LT(errors.first, 5e-2) << "seed " << seed;
    EXPECT_LT(errors.second, 2e-4) << "seed " << seed;
  }
}

}  // namespace nnunet
