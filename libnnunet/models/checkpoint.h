// Reads and writes nnU-Net's checkpoints. A file's extension selects .pth or .safetensors.
#pragma once

#include "backends/training_session.h"
#include "model_archive/checkpoint_files.h"
#include "planning/recipe.h"

namespace nnunet {

// Everything in a checkpoint except its tensors.
struct CheckpointMetadata {
  std::string trainer_name;
  int epoch = 0;                 // the next epoch to run
  std::vector<int> mirror_axes;  // axes of the patch, so 0 is y in 2D
  std::optional<double> best_ema;
  Json init_args = Json::object();
  Json logging = Json::object();
  Json extras = Json::object();  // this project's additions, stored under kExtraKey
};

// Also removes the checkpoint of the same name in the other format.
void write_checkpoint(const fs::path& file, const TrainingConfig& config, const TrainingState& state,
                      const CheckpointMetadata& metadata, double learning_rate);

// Writes a checkpoint without an optimizer state, for prediction and fine-tuning.
void write_weights_checkpoint(const fs::path& file, const Graph& network, Buffer<float> weights,
                              const CheckpointMetadata& metadata);

enum class CheckpointContents : std::uint8_t {
  all,
  inference  // skips "logging" and "optimizer_state"
};

class CheckpointFile {
 public:
  // Opens the other format if `file` is missing.
  explicit CheckpointFile(const fs::path& file, CheckpointContents contents = CheckpointContents::all);

  const CheckpointMetadata& get_metadata() const { return metadata_; }
  bool has_batch_norm() const;
  std::optional<std::vector<Index>> find_tensor_shape(const std::string& name) const;
  std::vector<int> get_mirror_axes(int dimension_count) const;  // 0, 1, 2 are z, y, x, also in 2D

  // Throws if the checkpoint lacks a tensor of `network`, or has unexpected tensors other than extra heads.
  // The result reuses the memory of `storage`.
  Buffer<float> read_weights(const Graph& network, Buffer<float> storage = {}) const;

  // For fine-tuning: copies the layers whose names and shapes match into `state`, and returns the names of
  // the skipped layers. Heads are copied only if `fine_tuning` requests them, since they usually predict
  // other labels.
  std::vector<std::string> load_pretrained(const Graph& network, const FineTuningSettings& fine_tuning,
                                           const OptimizerSettings& settings, TrainingState& state) const;

  bool has_optimizer_state() const;  // false for nnU-Net 2.9's final checkpoints
  OptimizerState read_optimizer_state(const Graph& network, const OptimizerSettings& settings) const;

 private:
  void read_parameter(const Parameter& parameter, const PickleValue& tensor,
                      std::span<float> flat_values) const;
  OptimizerState decode_optimizer_state(
      const Graph& network, const OptimizerSettings& settings,
      const std::function<const Parameter*(Index position)>& get_parameter) const;
  const PickleValue& get_tensor(const Parameter& parameter) const;

  std::string file_;
  CheckpointMetadata metadata_;
  std::unique_ptr<TensorSource> source_;
  std::map<std::string, const PickleValue*> tensors_;
  // The names of the trained tensors, in the order of "optimizer_state".
  std::vector<std::string> trained_names_;
};

}  // namespace nnunet
