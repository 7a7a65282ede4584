// Tests the fast CPU kernels of attention and the voxelwise operations against LibTorch.
#include <hwy/targets.h>

#include "architectures/primus.h"
#include "backends/examples.h"
#include "helpers/test_graphs.h"

namespace nnunet {
namespace {

const EngineOptions kFast{.device = "cpu"}, kPlain{.engine = "plain"};

TrainingConfig make_config(Graph network, Index batch_size = 2) {
  return {std::move(network), batch_size, {{}, parse_label_scheme(kLabelSchemes[0])}, {1}};
}

Graph make_primus(const Shape& patch_size, double width, double head_count) {
  Architecture architecture = make_primus_architecture("S");
  for (const auto& [name, value] : std::map<std::string, double>{{"embed_dim", width},
                                                                 {"eva_numheads", head_count},
                                                                 {"eva_depth", 3},
                                                                 {"drop_path_rate", 0.6},
                                                                 {"tokenizer_channels_0", 3},
                                                                 {"tokenizer_channels_1", 5},
                                                                 {"tokenizer_channels_2", 18},
                                                                 {"tokenizer_channels_3", 20}})
    architecture.arguments.at(name) = value;
  return build_network(architecture, 2, 3, patch_size);
}

// Has a query grid unlike the keys', a value used twice by one operation, and operands with a norm and an
// activation.
Graph make_mixed_graph(const Shape& shape) {
  return build_test_graph(2, shape, [](GraphBuilder& builder, const Value& input) {
    const Value features = builder.add_leaky_relu(builder.add_instance_norm(
        "norm", builder.add_convolution("first", input, 36, {.kernel = {1, 3, 3}, .has_bias = false})));
    const Value pooled = builder.add_convolution("patches", features, 36, {{1, 2, 2}, {1, 2, 2}});
    const Value query =
        builder.add_rotary_embedding(builder.add_layer_norm("query", builder.add_sigmoid(features)), 2);
    const Value attended = builder.add_attention(
        "attention", query, pooled, builder.add_sigmoid(builder.add_product("square", pooled, pooled)), 2);
    const Value gated = builder.add_product("gate", builder.add_gelu(attended),
                                            builder.add_drop_path(builder.add_sigmoid(features), 0.3));
    builder.add_output(builder.add_linear(
        "head", builder.add_silu(builder.add_attention("self", gated, gated, gated, 3)), 3));
  });
}

class TransformerKernels : public testing::Test {
 protected:
  void SetUp() override { SKIP_WITHOUT_PLUGIN("libtorch"); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  // Compares each parameter's gradient separately, since their magnitudes differ by orders.
  static void expect_same_results(TrainingConfig config) {
    ASSERT_EQ(get_cpu_backend().find_unsupported_operation(config.network), "");
    set_negative_slope(config.network, 0.998);  // see expect_engines_agree
    const TrainingExample example(config);
    EXPECT_LT(compute_relative_error(example.compute_logits(kFast, config.network),
                                     example.compute_logits(kPlain, config.network)),
              1e-4);
    const auto session = make_training_session(kFast, config, {example.weights}),
               oracle = make_training_session(kPlain, config, {example.weights});
    EXPECT_NEAR(example.run_step(*session), example.run_step(*oracle), 1e-5);
    for (const Parameter& parameter : config.network.parameters) {
      const auto actual = session->get_gradient().subspan(parameter.offset, parameter.size),
                 expected = oracle->get_gradient().subspan(parameter.offset, parameter.size);
      const double magnitude =
          std::abs(std::ranges::max(expected, {}, [](float value) { return std::abs(value); }));
      EXPECT_LE(compute_max_difference(actual, expected), 1e-3 * magnitude + 1e-7) << parameter.name;
    }
  }
};

TEST_F(TransformerKernels, PrimusMatchesLibTorch) {
  expect_same_results(make_config(make_primus({16, 8, 24}, 132, 2), 4));  // the head width of S, B and L
  expect_same_results(make_config(make_primus({40, 48, 56}, 36, 3), 1));  // more tokens than one block
}

TEST_F(TransformerKernels, PrimusTrainsLikeLibTorch) {
  TrainingConfig config = make_config(make_primus({16, 16, 16}, 24, 2), 3);
  config.seed = 5;
  expect_engines_agree(kFast, kPlain, config);
}

TEST_F(TransformerKernels, MatchLibTorchOnEachInstructionSet) {
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    expect_same_results(make_config(make_mixed_graph({3, 10, 14})));
  }
}

TEST_F(TransformerKernels, FrozenParametersMatchLibTorch) {
  for (const std::size_t period : {2, 3}) {
    TrainingConfig config = make_config(make_primus({8, 16, 16}, 24, 2));
    const std::size_t parameter_count = config.network.parameters.size();
    for (std::size_t i = 0; i < parameter_count; ++i)
      config.learning_rate_factors.push_back(i < parameter_count / 2 || i % period == 0 ? 0 : 1);
    expect_same_results(config);
  }
}

TEST(DropPath, IsUnbiasedAndIndependentOfRankCount) {
  const std::vector<float> factors = DropPathSampler{1, 2, 0, 10'000}.sample_factors(3, 0.2);
  EXPECT_THAT(factors, testing::Each(testing::AnyOf(0.0F, 1.25F)));
  EXPECT_NEAR(std::accumulate(factors.begin(), factors.end(), 0.0) / 10'000, 1, 0.02);
  EXPECT_THAT((DropPathSampler{1, 2, 9'900, 100}.sample_factors(3, 0.2)),
              testing::ElementsAreArray(std::span(factors).last(100)));
  EXPECT_NE((DropPathSampler{1, 3, 0, 10'000}.sample_factors(3, 0.2)), factors);
}

TEST(GraphBuilder, RejectsMisusedParameter) {
  build_test_graph(4, {1, 2, 3}, [](GraphBuilder& builder, const Value& input) {
    const ParameterId factor = builder.add_parameter("factor", {4});
    EXPECT_ERROR(builder.add_position_embedding(input, factor), "has shape [4]; expected [1, 6, 4]");
    builder.add_scale(input, factor);
    EXPECT_ERROR(builder.add_scale(input, factor), "expected an unused result of add_parameter");
    EXPECT_ERROR(builder.add_rotary_embedding(input, 1), "expected a multiple of 6");
  });
}

}  // namespace
}  // namespace nnunet
