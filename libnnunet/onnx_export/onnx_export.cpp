#include "onnx_export/onnx_export.h"

#include <onnx/checker.h>

#include "base/version.h"
#include "onnx_export/network_writer.h"
#include "outputs/output_directory.h"

namespace nnunet {
namespace {

void declare_tensor(onnx::ValueInfoProto& value_info, const std::string& name, Index channel_count,
                    const Configuration& configuration) {
  value_info.set_name(name);
  auto& type = *value_info.mutable_type()->mutable_tensor_type();
  type.set_elem_type(onnx::TensorProto::FLOAT);
  type.mutable_shape()->add_dim()->set_dim_param("batch");
  type.mutable_shape()->add_dim()->set_dim_value(channel_count);
  for (const Index length : get_last_axes(configuration.patch_size, configuration.get_dimension_count()))
    type.mutable_shape()->add_dim()->set_dim_value(length);
}

Json describe_resampling(const ResamplingRule& rule) {
  if (!rule.is_enabled) return nullptr;
  return {{"order", rule.order},
          {"order_z", rule.order_z},
          {"force_separate_z", rule.force_separate_z ? Json(*rule.force_separate_z) : Json()},
          {"anisotropy_threshold", rule.anisotropy_threshold}};
}

Json describe_preprocessing(const ModelDescription& model) {
  const Configuration& configuration = model.configuration;
  Json channels;
  for (std::size_t c = 0; c < configuration.normalization_schemes.size(); ++c) {
    const IntensityStatistics& statistics = model.plans.intensities[c];
    Json& channel = channels.emplace_back(
        Json{{"name", model.dataset.channel_names.at(c)},
             {"normalization", get_normalization_name(configuration.normalization_schemes[c])},
             {"only_inside_nonzero", static_cast<bool>(configuration.use_mask_for_norm[c])}});
    if (configuration.normalization_schemes[c] == NormalizationScheme::ct)
      channel.update({{"clip", {statistics.percentile_00_5, statistics.percentile_99_5}},
                      {"mean", statistics.mean},
                      {"std", statistics.standard_deviation}});
  }
  std::array steps{"reorient", "transpose", "crop to the nonzero box", "normalize", "resample"};
  if (configuration.follows_v1) std::swap(steps[3], steps[4]);
  return {{"steps", steps},
          {"orientation", model.plans.reader.orientation},
          {"transpose_zyx", model.plans.transpose.source_axes},
          {"channels", channels},
          {"previous_stage_channels", model.get_previous_stage_channel_count()},
          {"spacing", get_last_axes(configuration.spacing, configuration.get_dimension_count())},
          {"resampling", describe_resampling(configuration.image_resampling)}};
}

Json describe_inference(const TrainedModel& model) {
  const Configuration& configuration = model.description.configuration;
  const LabelScheme& label_scheme = model.description.dataset.labels;
  Json outputs;
  for (const OutputChannel& output : label_scheme.get_output_channels())
    outputs.push_back({{"name", output.name}, {"label", output.label}});
  return {{"patch_size", get_last_axes(configuration.patch_size, configuration.get_dimension_count())},
          {"step_size", 0.5},
          {"gaussian_sigma_in_patches", 0.125},
          {"mirror_axes", model.first_checkpoint.get_metadata().mirror_axes},
          {"resampling", describe_resampling(configuration.logit_resampling)},
          {"decision", label_scheme.has_regions() ? "paint each output above 0, in order" : "argmax"},
          {"outputs", outputs}};
}

}  // namespace

void export_onnx(const Context& context, const ModelSelection& selection, const fs::path& file,
                 bool overwrite) {
  check_file_extension(file, ".onnx");
  const TrainedModel model = TrainedModel::open(selection);
  std::vector<fs::path> inputs{selection.path, model.directory / "plans.json",
                               model.directory / "dataset.json"};
  inputs.append_range(model.checkpoints);
  OutputFile output(file, {"export_onnx", overwrite, inputs});
  const Graph network = model.make_network();
  const Index weight_bytes = 4 * network.weight_count * std::ssize(model.checkpoints);
  require(weight_bytes < 2'100'000'000, ErrorCode::limit_exceeded,
          "an ONNX file holds at most 2 GB, but these {} folds need {} bytes; select fewer with `folds`",
          model.checkpoints.size(), weight_bytes);
  context.require_memory(3 * weight_bytes, "Exporting");

  onnx::ModelProto proto;
  proto.set_ir_version(kIrVersion);
  proto.add_opset_import()->set_version(kOpset);
  proto.set_producer_name("nnunet_export_onnx");
  proto.set_producer_version(std::string(get_version()));
  onnx::GraphProto& graph = *proto.mutable_graph();
  graph.set_name(model.description.configuration.name);
  declare_tensor(*graph.add_input(), "image", network.get_input_channel_count(),
                 model.description.configuration);
  declare_tensor(*graph.add_output(), "logits", network.get_output_channel_count(),
                 model.description.configuration);
  write_ensemble(graph, network, model.checkpoints.size(),
                 [&](std::size_t i) { return model.load_weights(i); });
  for (const auto& [key, value] : {std::pair{"preprocessing", describe_preprocessing(model.description)},
                                   {"inference", describe_inference(model)}}) {
    onnx::StringStringEntryProto& entry = *proto.add_metadata_props();
    entry.set_key(key);
    entry.set_value(value.dump());
  }
  onnx::checker::check_model(proto);
  output.write([&](const fs::path& staged_file) { write_file(staged_file, proto.SerializeAsString()); });
  context.log("Wrote {}, with {} of the folds", file.string(), model.checkpoints.size());
}

}  // namespace nnunet
