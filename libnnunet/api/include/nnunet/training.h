// Trains on a dataset that nnunet_plan_and_preprocess has prepared. It needs C++17.
//
// Errors are thrown as nnunet::Failure, and cancellation as nnunet::Stopped. Later releases keep programs
// compiling, but may require them to be rebuilt.
#pragma once

#include <nnunet/model.h>

#include <array>
#include <atomic>

#pragma GCC visibility push(default)

// A change to the layout of any type below needs a new number, so that an older binary fails to load.
namespace nnunet::training {
inline namespace abi_1 {

// This process's membership of a job that mpirun or srun started. In any other process there is one rank.
// Create at most one per process.
class ProcessGroup {
 public:
  ProcessGroup();
  ProcessGroup(const ProcessGroup&) = delete;
  ProcessGroup& operator=(const ProcessGroup&) = delete;
  ~ProcessGroup();

  int get_rank() const;
  int get_rank_count() const;

  struct Impl;
  const Impl& get_impl() const { return *impl_; }

 private:
  std::unique_ptr<Impl> impl_;
};

// The defaults and the accepted values are those of nnunet_train.
struct Options {
  std::string dataset;  // such as "4" or "Dataset004_Hippocampus"
  std::string configuration = "3d_fullres";
  std::string fold = "0";                     // a number or "all"; for train_folds also a list such as "0-4"
  std::string trainer = "nnUNetTrainer";      // a preset or a YAML file
  std::string plans = "nnUNetPlans";          // a name or a YAML overlay
  std::vector<std::string> recipe_overrides;  // each is "key=value"
  std::string pretrained_weights;             // a checkpoint

  // If empty, nnUNet_raw, nnUNet_preprocessed and nnUNet_results.
  std::string raw_directory, preprocessed_directory, results_directory;

  std::string device = "auto", precision = "auto", engine = "fast";
  int thread_count = 0;                         // 0: all that the process may use
  std::int64_t memory_budget_bytes = 0;         // 0: all that the process may use
  const ProcessGroup* process_group = nullptr;  // null trains on this process alone

  std::function<void(const std::string& line)> log;  // may be called from any thread
  const std::atomic<bool>* cancel_flag = nullptr;
};

struct EpochReport {
  int epoch = 0;
  double learning_rate = 0, training_loss = 0;
  double validation_loss = 0, mean_dice = 0;  // NaN if the epoch had no validation
  std::vector<double> class_dice;             // for each foreground class or region; NaN if it is absent
  bool is_best = false;
  double seconds = 0;
};

// Each callback may be empty.
struct Observer {
  std::function<void(int epoch, double learning_rate)> on_epoch_start;
  std::function<void(double loss)> on_step;
  std::function<void(const EpochReport&)> on_epoch_end;
};

struct RunOptions {
  bool resume = false, overwrite = false;
  bool validate_only = false, validate_best = false, save_probabilities = false;
  std::vector<Observer> observers;  // called on rank 0
  std::vector<Observer> per_rank_observers;
};

// Does what nnunet_train does, checkpoints and the final validation included. Returns the model's directory.
std::string train_folds(const Options& options, const RunOptions& run_options = {});

// One rank's samples. A batch in host memory may also be filled by the caller.
struct Batch {
  const float* images = nullptr;  // (sample, channel, z, y, x)
  const std::int16_t* labels =
      nullptr;  // (sample, z, y, x); consecutive from 0, in the order of the declared values
  std::int64_t sample_count = 0, channel_count = 0;
  std::array<std::int64_t, 3> shape{};
  const void* gpu_stream = nullptr;  // opaque; if it is not null, both arrays are in GPU memory
};

struct ValidationResult {
  double loss = 0;
  std::vector<double> class_dice;  // on this rank's samples; NaN for an absent class
};

// The data loaders, network, loss and optimizer of one fold, for a custom training loop. It writes no results
// until `save_model`. Use it from one thread at a time.
class Trainer {
 public:
  explicit Trainer(const Options& options);
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;
  ~Trainer();

  // A batch is valid until the next call of the same function.
  Batch get_next_training_batch();
  Batch get_next_validation_batch();

  // Returns the loss. If it or its gradient is not finite, returns NaN and leaves the weights unchanged.
  double run_training_step(const Batch& batch, double learning_rate);
  ValidationResult run_validation_step(const Batch& batch);

  // Writes a model that nnunet_predict and nnunet::Model load. `directory` must be missing or empty.
  void save_model(const std::string& directory);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace abi_1
}  // namespace nnunet::training

#pragma GCC visibility pop
