#include "training/train.h"

#include "dataset/splits.h"
#include "distributed/launch.h"
#include "training/train_fold.h"

namespace nnunet {
namespace {

void validate_train_options(const TrainOptions& options) {
  options.engine.validate();
  require(static_cast<int>(options.resume) + static_cast<int>(options.overwrite) +
                  static_cast<int>(options.validate_only) <=
              1,
          "`resume`, `overwrite` and `validate_only` are mutually exclusive");
  require(options.pretrained_weights.empty() || !(options.resume || options.validate_only),
          "`pretrained_weights` cannot be combined with `resume` or `validate_only`");
  require(options.recipe_overrides.empty() || !options.validate_only,
          "`validate_only` does not train, so it accepts no recipe overrides; got {}",
          options.recipe_overrides.size());
  require(!(options.validate_best && options.disable_checkpointing),
          "`validate_best` needs checkpoint_best.pth, so it cannot be combined with `disable_checkpointing`");
}

// Distributes `folds` round-robin over the ranks. A failing fold does not stop the others; the errors are
// thrown together at the end.
void train_folds_independently(const Context& context, const Workspace& workspace, TrainOptions options,
                               std::span<const std::string> folds) {
  Context single_rank_context = context;
  single_rank_context.communicator = &Communicator::get_single_process();
  if (context.communicator->rank_count > 1)
    context.log("{} ranks share the folds; each fold's directory has its log",
                context.communicator->rank_count);
  std::vector<Error> errors;
  for (std::size_t i = context.communicator->rank; i < folds.size(); i += context.communicator->rank_count) {
    options.fold = folds[i];
    try {
      with_error_context("fold " + folds[i], [&] { train_fold(single_rank_context, workspace, options); });
    } catch (const Error& error) {
      errors.push_back(error);
    }
  }
  fail_if_any(errors, "not all folds were trained");
}

}  // namespace

void parse_training_arguments(const std::vector<std::string>& arguments, TrainOptions& options) {
  require(
      arguments.size() == 3 || arguments.size() == 4,
      "expected CONFIG DATASET FOLD, DATASET CONFIG FOLD or CONFIG TRAINER DATASET FOLD; got {} arguments",
      arguments.size());
  const bool is_dataset_first = arguments.size() == 3 && parse_dataset_id(arguments[0]).has_value();
  options.model.configuration = arguments[is_dataset_first ? 1 : 0];
  options.dataset = is_dataset_first ? arguments[0] : arguments[arguments.size() - 2];
  options.fold = arguments.back();
  if (arguments.size() == 3) return;
  require(options.model.trainer == ModelName().trainer,
          "the trainer is specified twice: {:?} as an option and {:?} as a positional argument",
          options.model.trainer, arguments[1]);
  options.model.trainer = arguments[1];
}

void train_folds(const Context& context, const Workspace& workspace, TrainOptions options) {
  validate_train_options(options);
  const Communicator& communicator = *context.communicator;
  const std::vector<std::string> folds = parse_fold_list(options.fold);
  if (folds.size() > 1)
    return run_then_barrier(communicator,
                            [&] { train_folds_independently(context, workspace, options, folds); });
  options.fold = folds[0];
  train_fold(context, workspace, options);
}

}  // namespace nnunet
