// Tests nnunet_convert_v1_model on files in nnU-Net v1's layout. `./run compare v1` checks masks against
// nnunet itself.
#include "backends/engine.h"
#include "commands/shell.h"
#include "evaluate/postprocess.h"
#include "formats/pth.h"
#include "helpers/test_graphs.h"
#include "inference/loaded_model.h"

namespace nnunet {
namespace {

constexpr Shape kPatchSize{4, 8, 12};

// The generic U-Net, with v1's parameter names. Its last decoder stage has the kernel of the second encoder
// stage.
Graph make_v1_network() {
  return build_test_graph(1, kPatchSize, [](GraphBuilder& builder, const Value& input) {
    const auto add_stage = [&](const std::string& name, bool is_split, Value value, Index channel_count,
                               const Shape& kernel, const Shape& stride) {
      for (const int i : {0, 1}) {
        const std::string block =
            name + (is_split ? fmt::format(".{}.blocks.0", i) : fmt::format(".blocks.{}", i));
        value = builder.add_convolution(block + ".conv", value, channel_count,
                                        {kernel, i == 0 ? stride : Shape{1, 1, 1}});
        value = builder.add_leaky_relu(builder.add_instance_norm(block + ".instnorm", value));
      }
      return value;
    };
    const Value skip = add_stage("conv_blocks_context.0", false, input, 4, {1, 3, 3}, {1, 1, 1});
    Value value = add_stage("conv_blocks_context.1", true, skip, 8, {3, 3, 3}, {1, 2, 2});
    value = builder.add_concatenation(
        {builder.add_transposed_convolution("tu.0", value, 4, {1, 2, 2}, false), skip});
    builder.add_output(builder.add_convolution(
        "seg_outputs.0", add_stage("conv_blocks_localization.0", true, value, 4, {3, 3, 3}, {1, 1, 1}), 3,
        {.has_bias = false}));
  });
}

class V1Model : public Shell {
 protected:
  V1Model() {
    write_plans();
    for (const int fold : {0, 1}) {
      Random random{static_cast<std::uint64_t>(fold)};
      weights.push_back(make_random_floats(network.weight_count, random));
      PthWriter writer;
      writer.open_dict().write_value("state_dict").open_dict();
      for (const Parameter& parameter : network.parameters) {
        writer.write_value(parameter.name);
        writer.write_tensor(
            {ElementType::from_type<float>(), parameter.shape,
             as_byte_view(std::span(weights.back()).subspan(parameter.offset, parameter.size))});
      }
      writer.close_dict().close_dict();
      writer.save(directory / fmt::format("v1/fold_{}/model_final_checkpoint.model", fold));
    }
  }

  void write_plans() const {
    write_file(directory / "v1/plans.pkl", PickleWriter().write_value(plans).finish());
  }

  Graph network = make_v1_network();
  std::vector<Buffer<float>> weights;
  Json plans = parse_json(R"({"num_modalities": 1, "num_classes": 2, "base_num_features": 4,
      "normalization_schemes": {"0": "nonCT"}, "use_mask_for_norm": {"0": false}, "list_of_npz_files": ["/data/patient_7.npz"],
      "dataset_properties": {"modalities": {"0": "MRI"}, "intensityproperties": null},
      "plans_per_stage": {"0": {"batch_size": 2, "patch_size": [4, 8, 12], "median_patient_size_in_voxels": [4, 8, 12],
      "current_spacing": [1, 1, 1], "pool_op_kernel_sizes": [[1, 2, 2]], "conv_kernel_sizes": [[1, 3, 3], [3, 3, 3]]}}})");
};

TEST_F(V1Model, AveragesProbabilitiesOfOriginalNetworks) {
  ASSERT_COMMAND_SUCCEEDS("nnunet_convert_v1_model -i v1 -o v2 && ! grep -r patient_7 v2");
  const TrainedModel trained_model = TrainedModel::open({directory / "v2"});
  EXPECT_THAT(trained_model.get_mirror_axes(), testing::ElementsAre(0, 1, 2));
  Random random{9};
  const Index voxel_count = compute_voxel_count(kPatchSize);
  const Image input(1, kPatchSize, make_random_floats(voxel_count, random));
  Buffer<float> expected(3 * voxel_count, 0), actual(expected);
  for (const Buffer<float>& fold_weights : weights) {
    const auto session = make_inference_session({.device = "cpu"}, network, fold_weights);
    const auto logits = session->run(0, {input.values.data(), 1, 1, kPatchSize}).get_host_values<float>();
    for (Index i = 0; i < 3 * voxel_count; ++i) {
      float sum = 0;
      for (Index c = 0; c < 3; ++c) sum += std::exp(logits[c * voxel_count + i % voxel_count] - logits[i]);
      expected[i] += 0.5F / sum;
    }
  }
  const auto model = LoadedModel::load({}, trained_model, {.device = "cpu"}, {});
  Session session;
  model->get_window().predict_masks(
      {}, session, input, {}, {.on_slice = [&](Index z, std::span<const float> values) {
        for (Index i = 0; i < std::ssize(values); ++i)
          actual[i % 3 * voxel_count + z * kPatchSize[1] * kPatchSize[2] + i / 3] = values[i];
      }});
  EXPECT_LT(compute_max_difference(actual, expected), 1e-4);
}

TEST_F(V1Model, NormalizesAfterResampling) {
  plans["plans_per_stage"]["0"]["current_spacing"] = {2, 2, 2};
  plans["use_mask_for_norm"]["0"] = true;
  write_plans();
  ASSERT_COMMAND_SUCCEEDS("nnunet_convert_v1_model -i v1 -o v2 -f 1");
  const ModelDescription model = TrainedModel::open({directory / "v2"}).description;
  Random random{9};
  Scan scan{.image = Image(1, {8, 16, 24}, make_random_floats(Index{8} * 16 * 24, random))};
  for (Index i = 0; i < std::ssize(scan.image.values); ++i) {
    const bool is_in_corner = i % 24 < 8 && i / 24 % 16 < 8;
    scan.image.values[i] = is_in_corner ? 0 : 100 + scan.image.values[i];
  }
  scan.geometry.stored_grid.shape = scan.image.shape;
  const Buffer<float> values =
      prepare_case(crop_case(scan, {}, {}), model.plans, model.configuration).image.values;
  ASSERT_EQ(std::ssize(values), compute_voxel_count(kPatchSize));
  constexpr int kOutsideVoxelCount = 4 * 4 * 4;
  EXPECT_EQ(std::ranges::count(values, 0), kOutsideVoxelCount);
  EXPECT_NEAR(std::inner_product(values.begin(), values.end(), values.begin(), 0.0) /
                  static_cast<double>(values.size() - kOutsideVoxelCount),
              1, 1e-4);
}

TEST_F(V1Model, KeepsPostprocessingAndLabelNames) {
  write_file(directory / "v1/postprocessing.json",
             R"({"for_which_classes": [[1, 2], 2], "min_valid_object_sizes": "None"})");
  write_file(directory / "dataset.json",
             R"({"modality": {"0": "MRI"}, "labels": {"0": "background", "1": "a", "2": "b"}})");
  ASSERT_COMMAND_SUCCEEDS("nnunet_convert_v1_model -i v1 -o v2 --dataset_json dataset.json");
  const LabelScheme labels = DatasetDescription::read(directory / "v2/dataset.json").labels;
  EXPECT_THAT(labels.names, testing::ElementsAre("background", "a", "b"));
  const Postprocessing steps = read_postprocessing(directory / "v2" / kDefaultPostprocessingFile, labels);
  ASSERT_THAT(steps, testing::SizeIs(2));
  Mask mask(1, {1, 2, 3}, Buffer<Label>{1, 2, 0, 0, 0, 1});
  postprocess_mask(mask, steps, Connectivity::faces);
  EXPECT_THAT(mask.values, testing::ElementsAre(1, 2, 0, 0, 0, 0));
}

TEST_F(V1Model, RejectsWhatItCannotReproduce) {
  const Json valid_plans = plans;
  for (const auto& [patch, message] : std::initializer_list<std::pair<const char*, const char*>>{
           {R"({"base_num_features": 8})", "the plans require"},
           {R"({"conv_per_stage": 3})", "is missing"},
           {R"({"normalization_schemes": {"0": "CT2"}})", "CT2"},
           {R"({"normalization_schemes": {"0": 3}})", "wrong type"},
           {R"({"preprocessor_name": "Other"})", "Other"},
           {R"({"plans_per_stage": {"1": {}}})", "which names the trained one"}}) {
    (plans = valid_plans).merge_patch(parse_json(patch));
    write_plans();
    EXPECT_COMMAND_FAILS("nnunet_convert_v1_model -i v1 -o v2", message);
    EXPECT_FALSE(fs::exists(directory / "v2"));
  }
  plans = valid_plans;
  write_plans();
  EXPECT_COMMAND_FAILS("nnunet_convert_v1_model -i v1 -o v1", "not an empty directory");
  EXPECT_COMMAND_FAILS("mv v1 nnUNetTrainerV2_Mish__p && nnunet_convert_v1_model -i *__p -o v2",
                       "--trust_trainer");
  ASSERT_COMMAND_SUCCEEDS(
      "mv *__p nnUNetTrainerV2_ep4000_nomirror__p && nnunet_convert_v1_model -i *__p -o v2");
  EXPECT_THAT(TrainedModel::open({directory / "v2"}).get_mirror_axes(), testing::IsEmpty());
}

}  // namespace
}  // namespace nnunet
