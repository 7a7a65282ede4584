// Tests the operations other than those of a U-Net against their definitions on LibTorch, and the fallback to
// it.
#include "backends/examples.h"
#include "helpers/test_graphs.h"

namespace nnunet {
namespace {

using testing::HasSubstr;

constexpr Index kChannelCount = 4, kVoxelCount = 12;
constexpr Shape kShape{2, 2, 3};

// Runs one operation on one random sample, with random parameters.
class GeneralOperation : public testing::Test {
 protected:
  void SetUp() override { SKIP_WITHOUT_PLUGIN("libtorch"); }

  // `define` returns the expected output for a channel and a voxel.
  void expect_matches(const std::function<Value(GraphBuilder&, const Value&)>& add_operation,
                      const std::function<double(Index, Index)>& define) {
    const Graph graph =
        build_test_graph(kChannelCount, kShape, [&](GraphBuilder& builder, const Value& value) {
          builder.add_output(add_operation(builder, value));
        });
    weights = make_random_floats(graph.weight_count, random);
    Buffer<float> expected;
    for (Index i = 0; i < graph.nodes.back().get_element_count(); ++i)
      expected.push_back(static_cast<float>(define(i / kVoxelCount, i % kVoxelCount)));
    const auto session = make_inference_session({.engine = "plain"}, graph, weights);
    EXPECT_LT(
        compute_relative_error(
            session->run(0, {input.data(), 1, kChannelCount, kShape}).get_host_values<float>(), expected),
        1e-5)
        << get_op_name(graph.nodes.back().type);
  }

  double get_input(Index channel, Index voxel) const { return input[channel * kVoxelCount + voxel]; }

  // Normalises over the given channels and voxels, and applies the channel's weight and bias.
  double normalize(Index channel, Index voxel, Range channels, Range voxels) const {
    double sum = 0, square_sum = 0;
    for (Index c = channels.begin; c < channels.end; ++c) {
      for (Index v = voxels.begin; v < voxels.end; ++v) {
        sum += get_input(c, v);
        square_sum += get_input(c, v) * get_input(c, v);
      }
    }
    const auto count = static_cast<double>(channels.size() * voxels.size());
    const double mean = sum / count, variance = square_sum / count - mean * mean;
    return (get_input(channel, voxel) - mean) / std::sqrt(variance + 1e-5) * weights[channel] +
           weights[kChannelCount + channel];
  }

  Random random{1};
  Buffer<float> input = make_random_floats(kChannelCount * kVoxelCount, random), weights;
};

TEST_F(GeneralOperation, ElementwiseOperationsMatchTheirDefinitions) {
  const auto sigmoid = [&](Index c, Index v) { return 1 / (1 + std::exp(-get_input(c, v))); };
  expect_matches(&GraphBuilder::add_sigmoid, sigmoid);
  expect_matches(&GraphBuilder::add_silu, [&](Index c, Index v) { return get_input(c, v) * sigmoid(c, v); });
  expect_matches(&GraphBuilder::add_gelu, [&](Index c, Index v) {
    return get_input(c, v) * std::erfc(-get_input(c, v) / std::sqrt(2)) / 2;
  });
  expect_matches([](GraphBuilder& builder,
                    const Value& x) { return builder.add_product("a", x, builder.add_sigmoid(x)); },
                 [&](Index c, Index v) { return get_input(c, v) * sigmoid(c, v); });
}

TEST_F(GeneralOperation, NormsMatchTheirDefinitions) {
  expect_matches([](GraphBuilder& builder, const Value& x) { return builder.add_layer_norm("a", x); },
                 [&](Index c, Index v) { return normalize(c, v, {0, kChannelCount}, {v, v + 1}); });
  expect_matches(
      [](GraphBuilder& builder, const Value& x) { return builder.add_group_norm("a", x, 2); },
      [&](Index c, Index v) { return normalize(c, v, {c / 2 * 2, c / 2 * 2 + 2}, {0, kVoxelCount}); });
}

TEST_F(GeneralOperation, GroupedConvolutionAndLinearMatchTheirDefinitions) {
  expect_matches(
      [](GraphBuilder& builder, const Value& x) {
        return builder.add_convolution("a", x, 6, {.kernel = {1, 1, 3}, .group_count = 2, .has_bias = false});
      },
      [&](Index c, Index v) {
        double sum = 0;
        for (Index i = 0; i < 6; ++i) {
          const Index x = v % 3 + i % 3 - 1;
          if (x >= 0 && x < 3) sum += weights[6 * c + i] * get_input(c / 3 * 2 + i / 3, v / 3 * 3 + x);
        }
        return sum;
      });
  expect_matches([](GraphBuilder& builder, const Value& x) { return builder.add_linear("a", x, 3); },
                 [&](Index c, Index v) {
                   double sum = weights[3 * kChannelCount + c];
                   for (Index i = 0; i < kChannelCount; ++i)
                     sum += weights[c * kChannelCount + i] * get_input(i, v);
                   return sum;
                 });
}

// The keys and values are max-pooled along x, which leaves 4 tokens.
TEST_F(GeneralOperation, AttentionOverPooledTokensMatchesItsDefinition) {
  const auto get_pooled = [&](Index c, Index token) {
    return std::max({get_input(c, 3 * token), get_input(c, 3 * token + 1), get_input(c, 3 * token + 2)});
  };
  expect_matches(
      [](GraphBuilder& builder, const Value& x) {
        const Value pooled = builder.add_max_pool("pool", x, {1, 1, 3});
        return builder.add_attention("a", x, pooled, builder.add_product("square", pooled, pooled), 2);
      },
      [&](Index c, Index v) {
        const Index head_begin = c / 2 * 2;
        double sum = 0, weight_sum = 0;
        for (Index token = 0; token < 4; ++token) {
          const double weight = std::exp((get_input(head_begin, v) * get_pooled(head_begin, token) +
                                          get_input(head_begin + 1, v) * get_pooled(head_begin + 1, token)) /
                                         std::sqrt(2));
          sum += weight * std::pow(get_pooled(c, token), 2);
          weight_sum += weight;
        }
        return sum / weight_sum;
      });
}

TEST_F(GeneralOperation, GradientMatchesFiniteDifference) {
  const Graph graph = build_test_graph(kChannelCount, kShape, [](GraphBuilder& builder, const Value& x) {
    const Value grouped = builder.add_silu(
        builder.add_group_norm("a", builder.add_convolution("b", x, 8, {{1, 3, 3}, {1, 1, 1}, 2}), 2));
    const Value tokens = builder.add_layer_norm("c", builder.add_gelu(builder.add_linear("d", grouped, 8)));
    builder.add_output(builder.add_linear("head", builder.add_attention("e", tokens, grouped, tokens, 2), 3));
  });
  const TrainingConfig config{graph, 2, {{}, parse_label_scheme(kLabelSchemes[0])}, {1}};
  const TrainingExample example(config);
  const auto session = make_training_session({.engine = "plain"}, config, {example.weights});
  example.run_step(*session);
  const std::span<const float> gradient = session->get_gradient();
  for (const Parameter& parameter : graph.parameters) {
    // Steps along the parameter's own gradient, where the derivative is the gradient's norm.
    const std::span direction = gradient.subspan(parameter.offset, parameter.size);
    const double norm =
        std::sqrt(std::inner_product(direction.begin(), direction.end(), direction.begin(), 0.0));
    const auto compute_loss_at = [&](double distance) {
      Buffer<float> moved_weights = example.weights;
      for (Index i = 0; i < parameter.size; ++i)
        moved_weights[parameter.offset + i] += static_cast<float>(distance * direction[i] / norm);
      return make_training_session({.engine = "plain"}, config, {moved_weights})
          ->run_validation_step(example.get_view())
          .get()
          .loss;
    };
    EXPECT_NEAR((compute_loss_at(0.01) - compute_loss_at(-0.01)) / 0.02 / norm, 1, 0.01) << parameter.name;
  }
}

Graph make_unet(ActivationType activation) {
  return build_network(
      {.stages = {{4, {3, 3, 3}, {1, 1, 1}}, {8, {3, 3, 3}, {2, 2, 2}}}, .activation = activation}, 1, 3,
      {4, 4, 4});
}

TEST(EngineSelection, FallsBackToLibTorchOnlyForMissingOperation) {
  SKIP_WITHOUT_PLUGIN("libtorch");
  const LoggingContext context;
  EXPECT_EQ(
      select_capable_engine({.device = "cpu"}, make_unet(ActivationType::leaky_relu), context.on_log).engine,
      "fast");
  EXPECT_EQ(context.log_text, "");
  const Graph graph = build_test_graph(1, kShape, [](GraphBuilder& builder, const Value& x) {
    builder.add_output(
        builder.add_linear("head", builder.add_group_norm("norm", builder.add_linear("a", x, 4), 2), 3));
  });
  EXPECT_EQ(select_capable_engine({}, graph, context.on_log).engine, "plain");
  EXPECT_THAT(context.log_text,
              HasSubstr("runs on LibTorch, because the fast CPU back end lacks group norm (at norm)"));
  EXPECT_ERROR(select_capable_engine({.device = "cpu", .precision = "bf16"}, graph),
               "`precision` cannot be \"bf16\"");
  for (const char* device : {"cuda:", "cuda:-1", "cuda:x", "gpu"})
    EXPECT_ERROR(select_capable_engine({.device = device}, graph), "`device` cannot be");
}

TEST(EngineSelection, ExplicitGpuIsNeverReplacedByCpu) {
  SKIP_WITHOUT_GPU();
  EXPECT_ERROR(select_capable_engine({.device = "cuda"}, make_unet(ActivationType::silu)),
               "the fast GPU back end lacks SiLU");
  EXPECT_ERROR(EngineOptions{.device = fmt::format("cuda:{}", get_gpu_count())}.validate(),
               "the highest GPU index");
}

}  // namespace
}  // namespace nnunet
