#include "models/trained_model.h"

#include "architectures/primus.h"
#include "dataset/splits.h"
#include "model_archive/model_archive.h"
#include "models/trainer_names.h"
#include "planning/recipe.h"
#include "planning/shareable.h"

namespace nnunet {
namespace {

fs::path unpack_single_model(const fs::path& archive, const fs::path& output_directory) {
  std::vector<fs::path> models = install_models(archive, output_directory, false);
  // The zip of a cascade also contains its first stage, which is not the model to open.
  if (models.size() == 2 && models[0].string().ends_with("__3d_cascade_fullres") &&
      models[1].string().ends_with("__3d_lowres"))
    models.pop_back();
  require(models.size() == 1,
          "{} contains {} models; expected 1. Install it with nnunet_install_pretrained_model_from_zip and "
          "select one of them",
          archive.string(), models.size());
  return models[0];
}

std::vector<fs::path> find_checkpoints(const fs::path& directory, std::vector<std::string> folds,
                                       const std::string& checkpoint_name) {
  const auto get_checkpoint_path = [&](const std::string& fold) {
    return resolve_checkpoint_file(directory / ("fold_" + fold) / validate_path_component(checkpoint_name));
  };
  if (folds.empty()) {
    for (const std::string& entry : list_directory(directory)) {
      if (entry.starts_with("fold_") && entry != "fold_all" &&
          fs::exists(get_checkpoint_path(entry.substr(5))))
        folds.push_back(entry.substr(5));
    }
    if (folds.empty() && fs::exists(get_checkpoint_path("all"))) folds = {"all"};
    require(!folds.empty(),
            "no fold of {} has a {}; finish training, or choose another file with `checkpoint`",
            directory.string(), checkpoint_name);
  }
  std::vector<fs::path> files;
  for (const std::string& fold : folds) {
    files.push_back(get_checkpoint_path(parse_fold_name(fold)));
    require(fs::exists(files.back()),
            "{} is missing; choose other folds with `folds`, or another file with `checkpoint`",
            files.back().string());
  }
  return files;
}

CheckpointFile open_checkpoint(const fs::path& file, bool trust_trainer) {
  CheckpointFile checkpoint(file, CheckpointContents::inference);
  const std::string& trainer = checkpoint.get_metadata().trainer_name;
  if (!trust_trainer) with_error_context(file.string(), [&] { reject_unsupported_trainer(trainer); });
  require(
      trust_trainer || is_known_trainer(trainer) || find_trainer_architecture(trainer),
      "{}: the trainer {:.200?} is unknown, and may have changed the network's normalisation, activation or "
      "forward pass, which its weights do not show; if it uses the network in plans.json, pass "
      "`trust_trainer`",
      file.string(), trainer);
  return checkpoint;
}

}  // namespace

Graph ModelDescription::make_network(bool use_batch_norm) const {
  Architecture architecture = configuration.architecture;
  if (use_batch_norm) architecture.norm_type = NormType::batch;
  return build_network(architecture, dataset.get_channel_count() + get_previous_stage_channel_count(),
                       dataset.labels.get_output_channel_count(), configuration.patch_size);
}

Json make_init_arguments(const ModelDescription& model, const std::string& fold) {
  return {{"plans", model.plans.json},
          {"configuration", model.configuration.name},
          {"fold", fold == "all" ? Json("all") : Json(std::stoi(fold))},
          {"dataset_json", make_shareable_dataset_json(model.dataset.json)}};
}

TrainedModel TrainedModel::open(const ModelSelection& selection) {
  const auto unpacked_directory = fs::is_regular_file(selection.path)
                                      ? std::make_shared<ScratchDirectory>(fs::temp_directory_path())
                                      : nullptr;
  require(unpacked_directory || fs::is_directory(selection.path),
          "the model path {} is neither a directory nor a zip file", selection.path.string());
  fs::path directory = unpacked_directory
                           ? unpack_single_model(selection.path, unpacked_directory->get_path())
                           : fs::canonical(selection.path);
  std::vector<std::string> folds = selection.folds;
  if (const std::string name = directory.filename().string();
      name.starts_with("fold_") && !fs::exists(directory / "plans.json")) {
    if (folds.empty()) folds = {name.substr(5)};
    directory = directory.parent_path();
  }
  const std::vector<fs::path> files = find_checkpoints(directory, folds, selection.checkpoint);
  CheckpointFile first_checkpoint = open_checkpoint(files[0], selection.trust_trainer);
  const auto configuration_name = with_error_context(files[0].string(), [&] {
    return get_json_field<std::string>(first_checkpoint.get_metadata().init_args, "configuration");
  });
  const Plans plans = Plans::read(directory / "plans.json");
  std::optional<Architecture> architecture =
      find_trainer_architecture(first_checkpoint.get_metadata().trainer_name);
  if (architecture)
    infer_primus_sizes(*architecture,
                       [&](const std::string& name) { return first_checkpoint.find_tensor_shape(name); });
  return {unpacked_directory,
          directory,
          files,
          std::move(first_checkpoint),
          {plans, DatasetDescription::read(directory / "dataset.json"),
           plans.get_configuration(configuration_name, architecture)},
          selection.trust_trainer};
}

Buffer<float> TrainedModel::load_weights(std::size_t checkpoint_index, Buffer<float> storage) const {
  return checkpoint_index == 0 ? first_checkpoint.read_weights(make_network(), std::move(storage))
                               : open_checkpoint(checkpoints[checkpoint_index], trust_trainer)
                                     .read_weights(make_network(), std::move(storage));
}

}  // namespace nnunet
