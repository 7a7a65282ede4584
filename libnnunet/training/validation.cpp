#include "training/validation.h"

#include "evaluate/result_files.h"

namespace nnunet {
namespace {

constexpr const char* kProducer = "validation";

bool has_probabilities(const fs::path& directory) {
  return fs::is_directory(directory) &&
         std::ranges::any_of(list_directory(directory),
                             [](const std::string& name) { return name.ends_with(".npz"); });
}

}  // namespace

FoldValidation::FoldValidation(const Context& context, const ModelDescription& model, const FoldCases& cases,
                               fs::path fold_directory, bool save_probabilities,
                               bool should_discard_old_results)
    : model_(model),
      cases_(cases),
      fold_directory_(std::move(fold_directory)),
      save_probabilities_(save_probabilities ||
                          (!should_discard_old_results && has_probabilities(output_directory_))) {
  for (const std::string& name : cases.split.validation) {
    with_error_context(name, [&] {
      geometries_.push_back(read_case_geometry(cases.store.get_properties_file(name), model.plans.transpose));
      check_writable(name + model.dataset.file_extension, geometries_.back().image_geometry.stored_grid,
                     model.dataset.labels.declared_values[model.dataset.labels.label_count - 1]);
    });
  }
  if (context.communicator->is_root() && !should_discard_old_results) open_output_directory();
}

std::unique_ptr<StagedDirectory> FoldValidation::open_output_directory() const {
  auto output = std::make_unique<StagedDirectory>(
      output_directory_, OutputPolicy{.producer = kProducer, .error_hint = "move it out of that directory"});
  std::vector<std::string> mask_names, file_names{"summary.json"};
  for (const std::string& name : cases_.split.validation) {
    mask_names.push_back(name + model_.dataset.file_extension);
    if (save_probabilities_) file_names.insert(file_names.end(), {name + ".npz", name + ".pkl"});
  }
  adopt_unrecorded_results(output->get_old_record(), output_directory_, kProducer, mask_names);
  file_names.append_range(mask_names);
  // A summary.json that an evaluation command rewrote describes the old masks. Take ownership of it, so that
  // it is replaced together with them.
  if (const auto entry = output->get_old_record().find_entry(file_names[0]);
      entry && entry->producer != kProducer) {
    output->get_old_record().append(std::array{OutputEntry{entry->file, entry->sha256, kProducer}});
  }
  output->check_writable(file_names);
  return output;
}

void FoldValidation::check_memory(const Context& context, const SlidingWindow& window) {
  for (std::size_t i = 0; i < geometries_.size(); ++i) {
    const Index case_bytes = estimate_prediction_bytes(model_, window, geometries_[i]);
    context.require_memory(case_bytes, "The final validation of " + cases_.split.validation[i]);
    max_case_bytes_ = std::max(max_case_bytes_, case_bytes);
  }
}

// The cases are distributed round-robin over the ranks.
void FoldValidation::predict_cases(const Context& context, const Pipeline& pipeline,
                                   std::span<const std::pair<std::string, CaseStore>> next_stages) const {
  const fs::path staging_directory = StagedDirectory::get_staging_path(output_directory_);
  const Communicator& communicator = *context.communicator;
  const Index case_count = ceil_div(std::ssize(geometries_) - communicator.rank, communicator.rank_count);
  const auto get_case_index = [&](Index i) { return communicator.rank + i * communicator.rank_count; };
  const auto get_name = [&](Index i) -> const std::string& {
    return cases_.split.validation[get_case_index(i)];
  };
  std::vector stage_masks(case_count, std::vector<Mask>(next_stages.size()));
  Progress progress(context, "Validating", case_count);

  const auto read_case = [&](Index i) {
    Image input = cases_.store.read_image(get_name(i));
    if (model_.get_previous_stage_channel_count() > 0)
      append_one_hot(input,
                     read_previous_stage_mask(cases_.previous_stage_directory, get_name(i), input.shape),
                     model_.get_previous_stage_channel_count());
    return PreparedInput{{.image = std::move(input), .geometry = geometries_[get_case_index(i)]}};
  };
  const auto make_extra_outputs = [&](Index i) {
    ExtraOutputs extra_outputs{save_probabilities_ ? staging_directory / (get_name(i) + ".npz") : ""};
    for (std::size_t stage = 0; stage < next_stages.size(); ++stage)
      extra_outputs.resampled_masks.emplace_back(next_stages[stage].second.read_shape(get_name(i)),
                                                 &stage_masks[i][stage]);
    return extra_outputs;
  };
  const auto write_case = [&](Index i, Mask mask, const ImageGeometry& geometry) {
    write_mask(staging_directory / (get_name(i) + model_.dataset.file_extension), std::move(mask), geometry);
    for (std::size_t stage = 0; stage < next_stages.size(); ++stage)
      write_previous_stage_mask(
          fold_directory_.parent_path() / "predicted_next_stage" / next_stages[stage].first, get_name(i),
          std::exchange(stage_masks[i][stage], {}));
    if (context.verbose) context.log("Validated {}", get_name(i));
    progress.advance();
  };
  const auto throw_case_error = [&](Index i, const Error& error) {
    fail(error.get_code(), "{}: {}", get_name(i), error.what());
  };
  Session session;
  pipeline.run(context.copy_without_progress(), session, case_count,
               {.read = read_case,
                .make_extra_outputs = make_extra_outputs,
                .write = write_case,
                .on_error = throw_case_error},
               {.max_case_bytes = max_case_bytes_});
}

void FoldValidation::run(const Context& context, const Pipeline& pipeline) {
  const fs::path preprocessed_directory = cases_.store.get_directory().parent_path();
  std::vector<std::pair<std::string, CaseStore>> next_stages;
  for (const std::string& stage_name : model_.configuration.next_stages) {
    const fs::path directory =
        preprocessed_directory / model_.plans.get_configuration(stage_name).data_identifier;
    if (fs::is_directory(directory)) {
      next_stages.emplace_back(stage_name, directory);
    } else {
      context.log(
          "{} is not preprocessed. To train it, preprocess it and validate this fold again with "
          "`validate_only`",
          stage_name);
    }
  }

  const Communicator& communicator = *context.communicator;
  const std::unique_ptr<StagedDirectory> output = communicator.is_root() ? open_output_directory() : nullptr;
  communicator.barrier();
  predict_cases(context, pipeline, next_stages);
  communicator.barrier();
  if (!communicator.is_root()) return;
  const EvaluationSummary summary = evaluate_predictions(
      context, Evaluation::from_label_scheme(preprocessed_directory / "gt_segmentations",
                                             output->get_staging_directory(), model_.plans.reader,
                                             model_.dataset.labels));
  write_staged_summary(summary, output->get_staging_directory(), output_directory_);
  output->commit();
  log_evaluation_summary(context, summary);
  context.log("Mean Validation Dice: {:.6f}", summary.compute_mean_dice());
}

}  // namespace nnunet
