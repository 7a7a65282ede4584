// Tests of graph construction, fusion, the derived backward pass and the memory planner.
#include "architectures/registry.h"
#include "graph/memory_plan.h"
#include "helpers/helpers.h"
#include "helpers/test_graphs.h"

namespace nnunet {
namespace {

using testing::ElementsAre;
using Kind = Step::Kind;

Graph make_unet(const char* class_name = kPlainUNet) {
  return build_network(
      {.class_name = class_name, .stages = {{4, {3, 3, 3}, {1, 1, 1}, 1, 1}, {8, {3, 3, 3}, {2, 2, 2}, 1}}},
      1, 3, {4, 4, 4});
}

// Returns "KIND LAYER" for each weight or data gradient.
std::vector<std::string> list_convolution_gradients(const FusedGraph& graph, const Schedule& schedule) {
  std::vector<std::string> names;
  for (const Step& step : schedule.steps) {
    if (step.kind == Kind::weight_gradient || step.kind == Kind::input_gradient)
      names.push_back(fmt::format("{} {}", get_step_name(step.kind), graph.layers[step.layer].name));
  }
  return names;
}

TEST(GraphBuilder, InfersShapesAndParameters) {
  const Graph graph = build_test_graph(6, {4, 9, 8}, [](GraphBuilder& builder, const Value& input) {
    const Value strided =
        builder.add_convolution("a", input, 4, {.kernel = {1, 3, 4}, .stride = {2, 2, 4}, .group_count = 2});
    EXPECT_EQ(strided.shape, (Shape{2, 5, 2}));
    const Value upsampled = builder.add_transposed_convolution("b", strided, 5, {1, 2, 3}, false);
    EXPECT_EQ(upsampled.shape, (Shape{2, 10, 6}));
    EXPECT_EQ(builder.add_concatenation({upsampled, builder.add_linear("c", upsampled, 2)}).channel_count, 7);
  });
  std::vector<std::pair<std::string, std::vector<Index>>> actual;
  for (const Parameter& parameter : graph.parameters) actual.emplace_back(parameter.name, parameter.shape);
  EXPECT_EQ(actual, (decltype(actual){{"a.weight", {4, 3, 1, 3, 4}},
                                      {"a.bias", {4}},
                                      {"b.weight", {4, 5, 1, 2, 3}},
                                      {"c.weight", {2, 5}},
                                      {"c.bias", {2}}}));
}

TEST(GraphBuilder, RejectsInvalidOperations) {
  build_test_graph(6, {4, 9, 8}, [](GraphBuilder& builder, const Value& input) {
    EXPECT_ERROR(builder.add_convolution("a", input, 4, {.group_count = 4}),
                 "4 groups or heads do not divide 6 channels");
    EXPECT_ERROR(builder.add_convolution("a", input, 4, {.stride = {0, 1, 1}}), "expected 1 to 64");
    EXPECT_ERROR(builder.add_convolution("a", input, 4, {.kernel = {6, 1, 1}}), "exceeds the input shape");
    EXPECT_ERROR(builder.add_linear("a", input, 0), "has 0 channels");
    EXPECT_ERROR(builder.add_max_pool("a", input, {2, 2, 2}), "does not divide");
    EXPECT_ERROR(builder.add_sum("a", input, builder.add_linear("b", input, 2)), "its inputs differ");
    EXPECT_ERROR(builder.add_attention("a", input, input, input, 4), "do not divide");
    EXPECT_ERROR(builder.add_gelu({}), "which this builder did not return");
    EXPECT_ERROR(builder.add_concatenation({}), "has no inputs");
  });
}

TEST(ArchitectureRegistry, ValidatesNamesAndOutputs) {
  EXPECT_ERROR(register_architecture(kPlainUNet, [](auto&&...) {}), "already registered");
  register_architecture("Faulty", [](GraphBuilder& builder, const Architecture& architecture,
                                     Index channel_count) {
    const double fault = architecture.arguments.at("fault");
    Value value =
        builder.add_convolution("first", builder.get_input(), 2, {.stride = {1, 1, fault == 1 ? 2 : 1}});
    value = builder.add_linear(fault == 2 ? "first" : "second", value, channel_count + (fault == 3 ? 1 : 0));
    if (fault != 4) builder.add_output(value);
  });
  const auto build = [](double fault) {
    return build_network({.class_name = "Faulty", .arguments = {{"fault", fault}}}, 1, 3, {2, 2, 2});
  };
  EXPECT_EQ(build(0).get_output_channel_count(), 3);
  EXPECT_ERROR(build(1), "expected the patch size");
  EXPECT_ERROR(build(2), "two parameters are named \"first.weight\"");
  EXPECT_ERROR(build(3), "has 4 channels; expected 3");
  EXPECT_ERROR(build(4), "Faulty: the network has no output");
}

TEST(Fusion, GroupsUNetOperationsIntoPatterns) {
  const FusedGraph graph = fuse_operations(make_unet(), 1);
  std::vector<Pattern> patterns;
  for (const Layer& layer : graph.layers) patterns.push_back(layer.pattern);
  EXPECT_THAT(patterns, ElementsAre(Pattern::input, Pattern::convolution, Pattern::convolution,
                                    Pattern::transposed_convolution, Pattern::convolution, Pattern::head));
  EXPECT_EQ(graph.layers[4].name, "decoder.stages.0.convs.0");
  EXPECT_THAT(graph.layers[4].inputs, ElementsAre(3, 1));
  EXPECT_THAT(graph.layers[1].consumers, ElementsAre(2, 4));
  EXPECT_EQ(graph.layers[4].negative_slope, 0.01F);
}

TEST(Fusion, KeepsValueThatHasAnotherUse) {
  const Graph graph = build_test_graph(1, {2, 2, 2}, [](GraphBuilder& builder, const Value& input) {
    const Value convolved = builder.add_convolution("a", input, 2);
    builder.add_output(builder.add_linear(
        "head", builder.add_sum("sum", convolved, builder.add_instance_norm("norm", convolved)), 2));
  });
  const FusedGraph fused_graph = fuse_operations(graph, 1);
  EXPECT_FALSE(fused_graph.layers[1].has_norm());
  EXPECT_EQ(fused_graph.layers[2].pattern, Pattern::unfused);
}

TEST(Schedule, OmitsGradientsThatOnlyFrozenLayersNeed) {
  const FusedGraph graph = fuse_operations(make_unet(), 1);
  std::vector<bool> is_trained;
  for (const Parameter& parameter : graph.parameters)
    is_trained.push_back(parameter.name.starts_with("decoder."));
  EXPECT_THAT(list_convolution_gradients(graph, make_schedule(graph, is_trained, 1)),
              ElementsAre("weight gradient decoder.seg_layers.0", "data gradient decoder.seg_layers.0",
                          "weight gradient decoder.stages.0.convs.0",
                          "data gradient decoder.stages.0.convs.0", "weight gradient decoder.transpconvs.0"));
  EXPECT_THAT(list_convolution_gradients(graph, make_schedule(graph, {}, 1)), testing::IsEmpty());
}

// The first norm's parameters follow the second convolution's, so parameter order differs from layer order.
TEST(Schedule, ReducesEachGradientOnceAfterItIsFinal) {
  const Graph interleaved_graph =
      build_test_graph(1, {2, 2, 2}, [](GraphBuilder& builder, const Value& input) {
        const Value first = builder.add_convolution("a", input, 2),
                    second = builder.add_convolution("b", input, 2);
        builder.add_output(builder.add_linear(
            "head", builder.add_sum("sum", builder.add_instance_norm("norm", first), second), 2));
      });
  for (const Graph& network : {interleaved_graph, make_unet(kResidualUNet)}) {
    for (const Index bucket_size : {1, 500, 1 << 30}) {
      const FusedGraph graph = fuse_operations(network, 1);
      Index reduced_begin = std::ssize(graph.parameters);
      for (const Step& step :
           make_schedule(graph, std::vector(graph.parameters.size(), true), bucket_size).steps) {
        if (step.kind == Kind::reduce_gradients) {
          EXPECT_EQ(step.parameters.end, std::exchange(reduced_begin, step.parameters.begin));
        }
        if (step.kind == Kind::output_gradient || step.kind == Kind::weight_gradient) {
          EXPECT_THAT(graph.layers[step.layer].list_parameters(), testing::Each(testing::Lt(reduced_begin)));
        }
      }
      EXPECT_EQ(reduced_begin, 0);
    }
  }
}

TEST(MemoryPlan, SharesMemoryOnlyBetweenDisjointLifetimes) {
  // Step i reads buffer i - 1 and writes buffer i.
  Schedule schedule;
  for (int i = 1; i <= 6; ++i) schedule.steps.push_back({.layer = i});
  constexpr Index kBufferBytes = 1 << 20;
  const MemoryPlan plan(
      schedule, [](const Step& step) { return std::vector<BufferId>{{step.layer - 1}, {step.layer}}; },
      [&](BufferId) { return kBufferBytes; }, 64);
  EXPECT_LT(plan.get_arena_bytes(), 3 * kBufferBytes);
  for (int i = 0; i < 6; ++i) {
    EXPECT_GE(std::abs(plan.get_offset_bytes({i}, i) - plan.get_offset_bytes({i + 1}, i)), kBufferBytes);
    EXPECT_EQ(plan.get_offset_bytes({i}, i) % 64, 0);
  }
  EXPECT_ERROR(plan.get_offset_bytes({1}, 2), "outside its planned lifetime");
}

}  // namespace
}  // namespace nnunet
