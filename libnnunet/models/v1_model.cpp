#include "models/v1_model.h"

#include <fmt/ranges.h>

#include "base/text.h"
#include "dataset/splits.h"
#include "dataset/workspace.h"
#include "evaluate/postprocess.h"
#include "formats/pth.h"
#include "models/trained_model.h"
#include "models/trainer_names.h"
#include "models/v1_plans.h"
#include "outputs/staged_directory.h"

namespace nnunet {
namespace {

struct V1Fold {
  std::string name;
  fs::path checkpoint_file;
};

// v1 names the directory of fold "all" without a prefix.
std::vector<V1Fold> find_folds(const V1ModelOptions& options) {
  const std::string file_name =
      validate_path_component(options.checkpoint) + (options.checkpoint.ends_with(".model") ? "" : ".model");
  const auto make_fold = [&](const std::string& name) {
    return V1Fold{name, options.directory / (name == "all" ? name : "fold_" + name) / file_name};
  };
  std::vector<V1Fold> folds;
  for (const std::string& name : options.folds) {
    folds.push_back(make_fold(parse_fold_name(name)));
    require(fs::exists(folds.back().checkpoint_file), "{} is missing", folds.back().checkpoint_file.string());
  }
  for (const std::string& entry :
       options.folds.empty() ? list_directory(options.directory) : std::vector<std::string>()) {
    if ((entry.starts_with("fold_") || entry == "all") && fs::exists(options.directory / entry / file_name))
      folds.push_back(
          {parse_fold_name(entry == "all" ? entry : entry.substr(5)), options.directory / entry / file_name});
  }
  require(!folds.empty(), "no fold of {} has a {}; choose another file with `checkpoint`",
          options.directory.string(), file_name);
  return folds;
}

// What the plans do not say about a training.
struct V1Training {
  std::string trainer_name, dataset_name = "Dataset000_Converted";
  std::optional<int> stage;
};

// v1 stores a model in CONFIGURATION/TASK/TRAINER__PLANS, and the trainer's arguments beside each checkpoint.
// The latter take precedence.
V1Training identify_training(const fs::path& directory, const fs::path& checkpoint_file, int stage_count) {
  const std::string directory_name = directory.filename(), task_name = directory.parent_path().filename(),
                    configuration_name = directory.parent_path().parent_path().filename();
  V1Training training{directory_name.contains("__") ? directory_name.substr(0, directory_name.find("__"))
                                                    : "nnUNetTrainerV2"};
  if (task_name.starts_with("Task") && parse_dataset_id(task_name))
    training.dataset_name = "Dataset" + task_name.substr(4);
  if (stage_count == 1 || configuration_name == "3d_fullres") training.stage = stage_count - 1;
  if (configuration_name == "3d_lowres") training.stage = 0;
  if (const fs::path file = checkpoint_file.string() + ".pkl"; fs::exists(file)) {
    const Bytes bytes = read_file(file);
    with_error_context(file.string(), [&] {
      constexpr std::size_t kStageArgumentIndex = 5;
      const Pickle pickle(as_string_view(bytes));
      training.trainer_name = pickle.get_root().at("name").text;
      if (const Json stage = pickle.get_root().at("init").get_item(kStageArgumentIndex).to_json();
          stage.is_number_integer())
        training.stage = stage.get<int>();
    });
  }
  require(training.stage.has_value(),
          "the plans have {} stages, and {}.pkl, which names the trained one, is missing", stage_count,
          checkpoint_file.string());
  return training;
}

void check_trainer(std::string name, bool trust_trainer) {
  require(!name.contains("Cascade"),
          "the trainer {:.200?} is the second stage of a cascade, which cannot be converted", name);
  require(!name.contains("Regions"),
          "the trainer {:.200?} predicts regions, which a v1 model does not record", name);
  const std::string original_name = name;
  if (name.starts_with("nnUNetTrainerV2")) name.erase(name.find("V2"), 2);
  require(trust_trainer || is_known_trainer(name),
          "the trainer {:.200?} is unknown, and may have changed the network's normalisation or activation, "
          "which its weights do not "
          "show; if it uses the default network, pass `trust_trainer`",
          original_name);
}

std::vector<int> list_mirror_axes(const std::string& trainer_name, int dimension_count) {
  const std::string name = to_lower_case(trainer_name);
  if (name.contains("nomirror") || name.contains("no_mirror") || name.contains("noda")) return {};
  return dimension_count == 2 ? std::vector{0, 1} : std::vector{0, 1, 2};
}

// Maps the prefix of each module's parameters to its prefix in v1. There, the lowest resolution and each
// decoder stage keep their last convolution in a module of its own.
std::map<std::string, std::string> map_module_names(const Architecture& architecture) {
  std::map<std::string, std::string> names;
  const std::size_t last_stage = architecture.stages.size() - 1;
  const int convolution_count = architecture.stages[0].encoder_block_count;
  const auto map_stage = [&](const std::string& name, const std::string& v1_name, bool is_split) {
    for (int i = 0; i < convolution_count; ++i) {
      const std::string v1_block = v1_name + (is_split && i + 1 == convolution_count
                                                  ? ".1.blocks.0"
                                                  : fmt::format("{}.blocks.{}", is_split ? ".0" : "", i));
      names[fmt::format("{}.convs.{}.conv", name, i)] = v1_block + ".conv";
      names[fmt::format("{}.convs.{}.norm", name, i)] = v1_block + ".instnorm";
    }
  };
  for (std::size_t s = 0; s <= last_stage; ++s) {
    map_stage(fmt::format("encoder.stages.{}.0", s), fmt::format("conv_blocks_context.{}", s),
              s == last_stage);
    map_stage(fmt::format("decoder.stages.{}", s), fmt::format("conv_blocks_localization.{}", s), true);
    names[fmt::format("decoder.transpconvs.{}", s)] = fmt::format("tu.{}", s);
    names[fmt::format("decoder.seg_layers.{}", s)] = fmt::format("seg_outputs.{}", s);
  }
  return names;
}

// Copies `tensor` to `destination`, with each kernel centred in the larger one of `parameter`.
void copy_centered(const TensorSource& source, const PickleValue& tensor, const Parameter& parameter,
                   float* destination) {
  const std::vector<Index> shape = source.describe_tensor(tensor).shape;
  Shape kernel{1, 1, 1}, padded_kernel{1, 1, 1};
  bool is_compatible = shape.size() == parameter.shape.size();
  for (std::size_t i = 0; i < shape.size() && is_compatible; ++i) {
    is_compatible = shape[i] == parameter.shape[i] || (i >= 2 && shape[i] == 1 && parameter.shape[i] == 3);
    if (i < 2) continue;
    kernel[i + 3 - shape.size()] = shape[i];
    padded_kernel[i + 3 - shape.size()] = parameter.shape[i];
  }
  require(is_compatible, "its shape is {}; the plans require {}", shape, parameter.shape);
  const Buffer<float> values = source.read_tensor(tensor);
  const float* next_value = values.data();
  for (Index i = 0; i < parameter.size; ++i) {
    const Shape tap{i / padded_kernel[2] / padded_kernel[1] % padded_kernel[0],
                    i / padded_kernel[2] % padded_kernel[1], i % padded_kernel[2]};
    const bool is_stored = std::ranges::all_of(
        std::array{0, 1, 2}, [&](int axis) { return kernel[axis] == padded_kernel[axis] || tap[axis] == 1; });
    destination[i] = is_stored ? *next_value++ : 0;
  }
}

// v1's transposed convolutions and heads have no bias.
Buffer<float> read_weights(const fs::path& file, const Architecture& architecture, const Graph& network) {
  const PthReader source(file, [](const PickleGraph& graph) {
    return Pickle(graph, std::to_array<std::string_view>({"state_dict"}));
  });
  const PickleValue& state_dict = source.get_root().at("state_dict");
  std::map<std::string, const PickleValue*> unused_tensors;
  for (std::size_t i = 0; i + 1 < state_dict.items.size(); i += 2) {
    const std::string& name = state_dict.get_item(i).text;
    unused_tensors[name.starts_with("module.") ? name.substr(7) : name] = &state_dict.get_item(i + 1);
  }
  const std::map<std::string, std::string> module_names = map_module_names(architecture);
  Buffer<float> weights(network.weight_count, 0);
  for (const Parameter& parameter : network.parameters) {
    const std::size_t suffix_offset = parameter.name.rfind('.');
    const std::string name =
        module_names.at(parameter.name.substr(0, suffix_offset)) + parameter.name.substr(suffix_offset);
    const auto entry = unused_tensors.extract(name);
    if (!entry && name.ends_with(".bias") && !name.starts_with("conv_blocks")) continue;
    require(!entry.empty(), "tensor {:?} is missing, so the network is not the default trainer's", name);
    with_error_context(
        name, [&] { copy_centered(source, *entry.mapped(), parameter, &weights[parameter.offset]); });
  }
  if (!unused_tensors.empty())
    fail("tensor {:.200?} is unexpected, so the network is not the default trainer's",
         unused_tensors.begin()->first);
  return weights;
}

Postprocessing read_v1_postprocessing(const fs::path& file, const LabelScheme& labels) {
  const Json json = read_json(file);
  return with_error_context(file.string(), [&] {
    const auto minimum_sizes = get_json_field(json, "min_valid_object_sizes", Json("None"));
    require(minimum_sizes == "None",
            "\"min_valid_object_sizes\" {:.200} is not supported; remove the file to convert without "
            "postprocessing",
            minimum_sizes.dump());
    Postprocessing steps;
    for (const Json& entry : get_json_field<std::vector<Json>>(json, "for_which_classes")) {
      const auto step_labels = get_json_field<std::vector<int>>(
          {{"for_which_classes", entry.is_array() ? entry : Json::array({entry})}}, "for_which_classes");
      require(!step_labels.empty() && std::ranges::min(step_labels) >= 1 &&
                  std::ranges::max(step_labels) < labels.label_count,
              "\"for_which_classes\" contains {}; expected labels from 1 to {}", step_labels,
              labels.label_count - 1);
      steps.push_back({{.labels = step_labels}, entry.is_array()});
    }
    return steps;
  });
}

DatasetDescription make_dataset(const V1Plans& plans, const fs::path& dataset_file) {
  Json json = plans.make_dataset_json();
  if (dataset_file.empty()) return DatasetDescription(json);
  const LabelScheme labels = DatasetDescription::read(dataset_file).labels;
  const std::vector<OutputChannel> channels = labels.get_output_channels();
  require(!labels.has_regions() && channels.size() == json["labels"].size() &&
              channels.back().label + 1 == std::ssize(channels),
          "{} does not have the model's labels, 0 to {}", dataset_file.string(), json["labels"].size() - 1);
  json["labels"] = Json::object();
  for (const OutputChannel& channel : channels)
    json["labels"][channel.label == 0 ? "background" : channel.name] = channel.label;
  return DatasetDescription(json);
}

ModelDescription convert_description(const V1Plans& v1_plans, const V1Training& training,
                                     const fs::path& dataset_file) try {
  const Plans plans(v1_plans.make_plans_json(training.dataset_name, training.stage.value_or(0)),
                    "the converted plans");
  return {plans, make_dataset(v1_plans, dataset_file),
          plans.get_configuration(plans.get_configuration_names()[0])};
} catch (const Json::exception& error) {
  fail("a value has the wrong type: {}", error.what());
}

}  // namespace

void convert_v1_model(const Context& context, const V1ModelOptions& options,
                      const fs::path& output_directory) {
  const fs::path plans_file = options.directory / "plans.pkl";
  require(fs::is_regular_file(plans_file),
          "{} is missing; expected the directory of a trained nnU-Net v1 model", plans_file.string());
  const V1Plans v1_plans(plans_file);
  const std::vector<V1Fold> folds = find_folds(options);
  const V1Training training = identify_training(fs::canonical(options.directory), folds[0].checkpoint_file,
                                                v1_plans.get_stage_count());
  check_trainer(training.trainer_name, options.trust_trainer);
  const ModelDescription model = with_error_context(
      plans_file.string(), [&] { return convert_description(v1_plans, training, options.dataset_file); });
  const Graph network = model.make_network(false);
  context.require_memory(3 * 4 * network.weight_count, "Converting");
  const std::vector<int> mirror_axes = list_mirror_axes(training.trainer_name, network.dimension_count);
  write_new_directory(output_directory, [&](const fs::path& directory) {
    write_json(directory / "plans.json", model.plans.json);
    write_json(directory / "dataset.json", model.dataset.json);
    if (const fs::path file = options.directory / "postprocessing.json"; fs::exists(file))
      write_postprocessing(directory / kDefaultPostprocessingFile,
                           read_v1_postprocessing(file, model.dataset.labels));
    for (const V1Fold& fold : folds) {
      context.check_cancelled();
      const CheckpointMetadata metadata{
          .trainer_name = mirror_axes.empty() ? "nnUNetTrainerNoMirroring" : "nnUNetTrainer",
          .mirror_axes = mirror_axes,
          .init_args = make_init_arguments(model, fold.name)};
      write_weights_checkpoint(
          directory / ("fold_" + fold.name) / ModelSelection().checkpoint, network,
          with_error_context(
              fold.checkpoint_file.string(),
              [&] { return read_weights(fold.checkpoint_file, model.configuration.architecture, network); }),
          metadata);
    }
  });
  context.log("Wrote {}: {}, with {} of the folds", output_directory.string(), model.configuration.name,
              folds.size());
}

}  // namespace nnunet
