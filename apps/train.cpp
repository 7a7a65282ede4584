#include "training/train.h"

#include "base/text.h"
#include "cli/network_options.h"
#include "dataset/splits.h"

using namespace nnunet;

int main(int argc, char** argv) {
  TrainOptions options;
  std::vector<std::string> positional_arguments;
  std::optional<int> epoch_count, iteration_count, validation_iteration_count, seed;
  std::string time_budget;
  Command command(
      "Trains a fold of one configuration, then validates it. FOLD may also list several, as 0-4 or 0,2.");
  command
      .add_required_option("WHAT", positional_arguments,
                           "CONFIG DATASET FOLD, DATASET CONFIG FOLD, or CONFIG TRAINER DATASET FOLD")
      .add_option("-tr", options.model.trainer,
                  "trainer: a preset such as nnUNetTrainer_100epochs, or a YAML recipe")
      .add_option("-p", options.model.plans, "plans, by name or as a YAML overlay")
      .add_option("--epochs", epoch_count, "epochs (default: the recipe's)")
      .add_option("--time", time_budget,
                  "the wall-clock budget of each fold, validation included, such as 20m or 1.5h")
      .add_option("--iterations", iteration_count, "training batches per epoch")
      .add_option("--val_iterations", validation_iteration_count, "validation batches per epoch")
      .add_option("--seed", seed, "seed of the initial weights and of all sampling (default: a fresh one)")
      .add_option("--set", options.recipe_overrides,
                  "other changes to the recipe, such as optimizer.learning_rate=0.001")
      .add_option("-pretrained_weights", options.pretrained_weights,
                  "start from this checkpoint's layers that fit, except its heads")
      .add_option("--c", options.resume, "continue from the newest checkpoint")
      .add_option("--overwrite", options.overwrite, "discard this fold's earlier run")
      .add_option("--val", options.validate_only, "only validate a finished run")
      .add_option("--val_best", options.validate_best,
                  "validate checkpoint_best.pth instead of the final weights")
      .add_option("--npz", options.save_probabilities, "save the validation probabilities, for ensembling")
      .add_option("--disable_checkpointing", options.disable_checkpointing, "write no checkpoints")
      .add_option("--deterministic", options.engine.deterministic,
                  "on a GPU, repeat bit for bit: no autotuning")
      .add_option("--profile", options.profile, "write trace.json, which Perfetto opens");
  add_rank_option(command, options.engine,
                  [&] { return static_cast<int>(parse_fold_list(positional_arguments.back()).size()); });
  add_engine_options(command, options.engine);
  return command.run(argc, argv, [&](const Context& context) {
    parse_training_arguments(positional_arguments, options);
    for (const auto& [key, value] : {std::pair{"epochs", epoch_count},
                                     {"iterations", iteration_count},
                                     {"val_iterations", validation_iteration_count},
                                     {"seed", seed}}) {
      if (value) options.recipe_overrides.push_back(fmt::format("{}={}", key, *value));
    }
    if (!time_budget.empty()) options.recipe_overrides.push_back("time=" + time_budget);
    if (const char* worker_count_text = std::getenv("nnUNet_n_proc_DA");
        worker_count_text != nullptr && *worker_count_text != '\0') {
      options.augmentation_worker_count = parse_integer(worker_count_text);
      require(options.augmentation_worker_count >= 0, "nnUNet_n_proc_DA must be a whole number, not {:?}",
              worker_count_text);
    }
    train_folds(context, Workspace::from_environment(context), options);
  });
}
