#include "training/observers.h"

#include <fmt/ranges.h>

#include <sstream>

#include "report/overlay.h"
#include "report/tensorboard.h"

namespace nnunet {
namespace {

std::string format_hours_and_minutes(double seconds) {
  const auto minutes = std::lround(seconds / 60);
  return fmt::format("{} h {} min", minutes / 60, minutes % 60);
}

// Renders the ground truth beside the prediction, for the batch's slice with the most foreground.
Canvas render_preview(const LabelScheme& labels, const BatchConfig& batch_config, TrainingSession& session,
                      const BatchView& batch_view, bool should_show_scan) {
  const auto [depth, height, width] = batch_config.patch_config.patch_size;
  HostBatch batch = copy_batch_to_host(batch_config, batch_view);
  const Mask ground_truth(1, {batch_config.get_local_batch_size() * depth, height, width},
                          std::move(batch.labels));
  const Index slice_index = find_max_foreground_slice(ground_truth), slice_voxel_count = height * width;
  const Buffer<float> logits = session.compute_slice_logits(batch_view, slice_index);
  Buffer<Label> predicted_labels(slice_voxel_count);
  for (Index i = 0; i < slice_voxel_count; ++i)
    predicted_labels[i] = labels.logits_to_label(&logits[i], slice_voxel_count);
  const auto intensities =
      std::span(batch.images)
          .subspan(
              (slice_index / depth * batch_config.get_input_channel_count() * depth + slice_index % depth) *
                  slice_voxel_count,
              slice_voxel_count);
  if (!should_show_scan) std::ranges::fill(intensities, 0.0F);
  return render_overlay(
      intensities,
      std::array<std::span<const Label>, 2>{
          std::span(ground_truth.get_row(0, slice_index, 0), slice_voxel_count), predicted_labels},
      height, should_show_scan ? 0.6 : 1, ceil_div(160, height));
}

}  // namespace

TrainingObserver make_log_observer(const Context& context, const Recipe& recipe,
                                   const TrainingPosition& position) {
  // The first 3 steps are warm-up. The estimate extrapolates from the next 5.
  const auto log_time_estimate = [&, step_count = 0, stopwatch = Stopwatch()](double) mutable {
    if (++step_count == 3) stopwatch = {};
    if (step_count != 8) return;
    const double steps_per_epoch = recipe.iterations + recipe.val_iterations / 3.0 / recipe.validate_every;
    const double remaining_seconds =
        stopwatch.get_elapsed_seconds() / 5 *
        (steps_per_epoch * (recipe.epochs - position.epoch) - position.iteration);
    context.log(
        "At this speed, training takes about {}",
        format_hours_and_minutes(std::min(
            remaining_seconds, recipe.time_budget_seconds.value_or(INFINITY) - position.elapsed_seconds)));
  };
  return {.on_epoch_start =
              [&](int epoch, double learning_rate) {
                context.log("Epoch {}", epoch);
                context.log("Current learning rate: {:.5g}", learning_rate);
              },
          .on_step = log_time_estimate,
          .on_epoch_end =
              [&](const EpochReport& report) {
                const EpochResult& result = report.result;
                context.log("train_loss {:.4f}", result.train_loss);
                if (result.is_validated()) context.log("val_loss {:.4f}", result.validation_loss);
                if (result.is_validated()) context.log("Pseudo dice {::.4f}", result.class_dice);
                context.log("Epoch time: {:.3f} s", report.times.total_seconds);
                context.log("Waited for data {:.1f}% of the time; about {} to go",
                            100 * report.times.get_data_wait_fraction(),
                            format_hours_and_minutes(report.remaining_seconds));
                if (report.is_best && recipe.schedule.should_monitor_loss)
                  context.log("New best validation loss");
                if (report.is_best && !recipe.schedule.should_monitor_loss)
                  context.log("New best EMA pseudo Dice: {:.4f}", result.ema_dice);
              }};
}

TrainingObserver make_progress_observer(const fs::path& output_directory, const LabelScheme& labels,
                                        const TrainingPosition& position) {
  // Drop the lines of epochs that a resumed run will repeat, and any truncated line.
  const fs::path metrics_file = output_directory / "metrics.jsonl";
  std::istringstream existing_lines(
      fs::exists(metrics_file) ? std::string(as_string_view(read_file(metrics_file))) : "");
  std::string kept_lines;
  for (std::string line; std::getline(existing_lines, line);) {
    const Json entry = Json::parse(line, nullptr, false);
    if (entry.is_object() && get_json_field(entry, "epoch", INT_MAX) < position.epoch)
      kept_lines += line + '\n';
  }
  write_file(metrics_file, kept_lines);
  return {.on_epoch_end = [=, &labels, &position](const EpochReport& report) {
    const EpochResult& result = report.result;
    Json entry{{"epoch", report.epoch},
               {"learning_rate", result.learning_rate},
               {"train_loss", result.train_loss},
               {"val_loss", result.validation_loss},
               {"mean_dice", result.mean_dice},
               {"ema_dice", result.ema_dice},
               {"seconds", report.times.total_seconds},
               {"data_wait_share", report.times.get_data_wait_fraction()},
               {"dice", Json::object()}};
    for (std::size_t i = 0; i < result.class_dice.size(); ++i)
      entry["dice"][labels.targets[i].name] = result.class_dice[i];
    std::ofstream(metrics_file, std::ios::app) << entry.dump() << '\n';
    plot_curves(output_directory / "progress.png", make_history_panels(position.history));
  }};
}

TrainingObserver make_tensorboard_observer(const fs::path& output_directory, bool should_show_scans,
                                           const LabelScheme& labels, const BatchConfig& batch_config,
                                           TrainingSession& session, const TrainingPosition& position) {
  const auto event_file = std::make_shared<EventFile>(output_directory, position.epoch);
  // Write at most one preview per 30 seconds, since rendering one per epoch would slow down short epochs.
  const auto write_preview = [&, event_file, should_show_scans,
                              next_preview_seconds = 0.0](const BatchView& batch) mutable {
    if (position.elapsed_seconds < next_preview_seconds) return;
    event_file->add_image(position.epoch, "validation/truth and prediction",
                          render_preview(labels, batch_config, session, batch, should_show_scans));
    next_preview_seconds = position.elapsed_seconds + 30;
  };
  return {.on_validation_start = write_preview,
          .on_epoch_end = [&labels, event_file](const EpochReport& report) {
            const EpochResult& result = report.result;
            for (const auto& [tag, value] :
                 {std::pair{"loss/training", result.train_loss},
                  {"loss/validation", result.validation_loss},
                  {"dice/mean", result.mean_dice},
                  {"dice/moving average", result.ema_dice},
                  {"learning rate", result.learning_rate},
                  {"time/epoch seconds", report.times.total_seconds},
                  {"time/share waiting for data", report.times.get_data_wait_fraction()}}) {
              event_file->add_scalar(report.epoch, tag, value);
            }
            for (std::size_t i = 0; i < result.class_dice.size(); ++i)
              event_file->add_scalar(report.epoch, "dice by class/" + labels.targets[i].name,
                                     result.class_dice[i]);
          }};
}

void TraceRecorder::add_span(Track track, std::string_view name, double seconds) {
  constexpr std::size_t kMaxEventCount = 100'000;
  if (events_.size() == kMaxEventCount) return;
  // Spans are reported slightly late, and Perfetto drops overlapping spans, so clamp the start to the end of
  // the track's previous span.
  const Index end_microseconds = std::lround(1e6 * stopwatch_.get_elapsed_seconds());
  const Index start_microseconds = std::max(std::exchange(last_end_microseconds_[track], end_microseconds),
                                            end_microseconds - std::lround(1e6 * seconds));
  events_.push_back({{"name", name},
                     {"ph", "X"},
                     {"pid", 1},
                     {"tid", track + 1},
                     {"ts", start_microseconds},
                     {"dur", end_microseconds - start_microseconds}});
}

void TraceRecorder::save(const fs::path& file) const { write_file(file, events_.dump()); }

}  // namespace nnunet
