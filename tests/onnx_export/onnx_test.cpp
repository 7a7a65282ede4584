// Tests nnunet_export_onnx. `./run compare onnx` also runs the exported files in ONNX Runtime and OpenVINO.
#include <onnx/checker.h>

#include "backends/engine.h"
#include "commands/shell.h"
#include "helpers/untrained_model.h"
#include "onnx_export/onnx_interpreter.h"

namespace nnunet {
namespace {

class OnnxExport : public Shell {
 protected:
  OnnxExport() { fs::create_directory_symlink(model.get_directory(), directory / "model"); }

  onnx::ModelProto read_model(const std::string& name) const {
    onnx::ModelProto proto;
    require(proto.ParseFromString(as_string_view(read_file(directory / name))), "{} is not an ONNX file",
            name);
    return proto;
  }

  void expect_export_matches_engine(const Json& plans, const EngineOptions& engine) {
    write_json(model.get_directory() / "plans.json", plans);
    const Graph network = model.read_description().make_network(false);
    Random random{3};
    const Image input(1, network.get_patch_size(),
                      make_random_floats(network.nodes[0].get_element_count(), random));
    const auto session = make_inference_session(engine, network, model.write_fold(0, 1));
    ASSERT_COMMAND_SUCCEEDS("nnunet_export_onnx -m model -o model.onnx");
    const onnx::ModelProto exported_model = read_model("model.onnx");
    EXPECT_NO_THROW(onnx::checker::check_model(exported_model, /*full_check=*/true));
    EXPECT_LT(compute_relative_error(
                  OnnxInterpreter(exported_model.graph()).evaluate_graph(input).values,
                  session->run(0, {input.values.data(), 1, 1, input.shape}).get_host_values<float>()),
              1e-4);
  }

  UntrainedModel model{directory.get_workspace(),
                       {.case_count = 5, .shape = {8, 16, 16}, .channel_name = "CT"}};
};

TEST_F(OnnxExport, AveragesLogitsOverFolds) {
  const ModelDescription description = model.read_description();
  const Shape& patch_size = description.configuration.patch_size;
  Random random{3};
  const Image input(1, patch_size, make_random_floats(compute_voxel_count(patch_size), random));
  std::vector<Buffer<float>> logits;
  for (const int fold : {0, 1}) {
    const auto session = make_inference_session({.device = "cpu"}, description.make_network(false),
                                                model.write_fold(fold, fold + 1));
    logits.emplace_back(std::from_range,
                        session->run(0, {input.values.data(), 1, 1, patch_size}).get_host_values<float>());
  }
  ASSERT_GT(compute_relative_error(logits[0], logits[1]), 0.5);
  Buffer<float> mean_logits(logits[0].size());
  std::ranges::transform(logits[0], logits[1], mean_logits.begin(),
                         [](float a, float b) { return (a + b) / 2; });

  ASSERT_COMMAND_SUCCEEDS(
      "nnunet_export_onnx -m model -o both.onnx && nnunet_export_onnx -mmodel -f1 -osecond.onnx");
  const onnx::ModelProto ensemble_model = read_model("both.onnx"),
                         second_fold_model = read_model("second.onnx");
  EXPECT_NO_THROW(onnx::checker::check_model(ensemble_model, /*full_check=*/true));
  EXPECT_LT(compute_relative_error(OnnxInterpreter(ensemble_model.graph()).evaluate_graph(input).values,
                                   mean_logits),
            1e-4);
  EXPECT_LT(compute_relative_error(OnnxInterpreter(second_fold_model.graph()).evaluate_graph(input).values,
                                   logits[1]),
            1e-4);
  EXPECT_EQ(parse_json(ensemble_model.metadata_props(0).value())["channels"][0]["mean"],
            description.plans.intensities[0].mean);
}

TEST_F(OnnxExport, GeluAndSiluMatchLibTorch) {
  SKIP_WITHOUT_PLUGIN("libtorch");
  for (const char* activation : {"torch.nn.GELU", "torch.nn.SiLU"}) {
    Json plans = read_json(model.get_directory() / "plans.json");
    plans["configurations"]["3d_fullres"]["architecture"]["arch_kwargs"].update(
        {{"nonlin", activation}, {"nonlin_kwargs", nullptr}});
    SCOPED_TRACE(activation);
    expect_export_matches_engine(plans, {.engine = "plain"});
  }
}

TEST_F(OnnxExport, PrimusMatchesEngine) {
  Json plans = read_json(model.get_directory() / "plans.json");
  plans["configurations"]["3d_fullres"].update(parse_json(R"({"patch_size": [16, 24, 16], "architecture": {
      "network_class_name": "PrimusV3", "arch_kwargs": {"embed_dim": 24, "eva_depth": 2, "eva_numheads": 2,
      "tokenizer_channels_0": 2, "tokenizer_channels_1": 3, "tokenizer_channels_2": 4, "tokenizer_channels_3": 5}}})"));
  expect_export_matches_engine(plans, {.device = "cpu"});
}

TEST_F(OnnxExport, OverwritesOnlyPreviouslyExportedFile) {
  model.write_fold(0, 1);
  write_file(directory / "valuable.onnx", "valuable");
  const std::string command = "nnunet_export_onnx -m model -o valuable.onnx";
  EXPECT_COMMAND_FAILS(command, "--overwrite");
  EXPECT_EQ(as_string_view(read_file(directory / "valuable.onnx")), "valuable");
  ASSERT_COMMAND_SUCCEEDS(command + " --overwrite && " + command);
  EXPECT_COMMAND_FAILS("nnunet_export_onnx -m model -o model/plans.json --overwrite", "expected .onnx");
}

TEST_F(OnnxExport, RejectsUnknownTrainerUnlessTrusted) {
  model.write_fold(0, 1, {"nnUNetTrainerMish"});
  EXPECT_COMMAND_FAILS("nnunet_export_onnx -m model -o model.onnx", "--trust_trainer");
  ASSERT_COMMAND_SUCCEEDS("nnunet_export_onnx -m model -o model.onnx --trust_trainer");
}

TEST_F(Shell, MisspelledOptionIsNotParsedAsAttachedValue) {
  EXPECT_COMMAND_FAILS("nnunet_export_onnx -m model -o model.onnx -fold 0", "unknown option -fold");
  EXPECT_COMMAND_FAILS("nnunet_export_model_to_zip -d1 -o model.zip -ch", "unknown option -ch");
}

}  // namespace
}  // namespace nnunet
