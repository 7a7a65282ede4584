// The training loop. Logging, checkpointing and caller-supplied hooks are attached as observers.
#pragma once

#include <ranges>

#include "augment/loader.h"
#include "backends/engine.h"
#include "training/history.h"

namespace nnunet {

// The progress of a run. Together with the TrainingSession's state, this is sufficient to resume it.
struct TrainingPosition {
  int epoch = 0;
  int iteration = 0;  // completed training steps in the current epoch
  double loss_sum = 0;
  double elapsed_seconds = 0;  // cumulative, including the runs before a resume
  History history;
  int stage = 0, stage_first_epoch = 0;  // of a progressive patch size

  // Metrics are comparable only between epochs with the same patch size.
  History get_stage_history() const {
    return {std::from_range, history | std::views::drop(std::max(stage_first_epoch, 0))};
  }
};

// The wall-clock time of one epoch, by phase.
struct EpochTimes {
  double total_seconds = 0, training_seconds = 0, data_wait_seconds = 0;
  BatchLoader::WorkerTimings worker_timings;

  double get_data_wait_fraction() const { return data_wait_seconds / total_seconds; }
};

struct EpochReport {
  int epoch;
  const EpochResult& result;
  bool is_best;
  EpochTimes times;
  double remaining_seconds;  // estimated
};

// Callbacks of the training loop. Each may be empty.
struct TrainingObserver {
  std::function<void(int epoch, double learning_rate)> on_epoch_start;
  std::function<void(double loss)> on_step;  // on a GPU, later steps are already queued
  // Polled after each step. If `should_pause` returns true, the loop drains the pending steps and calls
  // `on_pause`.
  std::function<bool()> should_pause;
  std::function<void()> on_pause;
  std::function<void(const BatchView&)> on_validation_start;  // receives the first validation batch
  std::function<void(const EpochReport&)> on_epoch_end;
  // Called on cancellation or a non-finite loss. The session still holds the last valid state.
  std::function<void()> on_interruption;
  std::function<void(std::string_view name, double seconds)> on_span;  // called when a timed span ends
};

struct TrainingData {
  BatchLoader &training_loader, &validation_loader;

  // Estimated durations that are reserved in a time budget: the work after the loop (final checkpoints and
  // validation), and one validation batch.
  double finalization_seconds = 0, validation_step_seconds = 0;

  int stage_count = 1;  // of a progressive patch size
};

// Returns true when training has finished. Returns false after it has changed `position.stage`; the caller
// then calls it again with loaders and a session for that stage.
bool run_training_loop(const Context& context, const Recipe& recipe, const TrainingData& data,
                       TrainingSession& session, TrainingPosition& position,
                       std::span<const TrainingObserver> observers);

}  // namespace nnunet
