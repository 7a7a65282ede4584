// Training observers that write the log, progress.png, metrics.jsonl, TensorBoard events and trace.json.
#pragma once

#include "training/loop.h"

namespace nnunet {

// Logs nnU-Net's per-epoch lines, and after the first steps an estimate of the total training time.
TrainingObserver make_log_observer(const Context& context, const Recipe& recipe,
                                   const TrainingPosition& position);

// Writes progress.png, and metrics.jsonl with one line per epoch.
TrainingObserver make_progress_observer(const fs::path& output_directory, const LabelScheme& labels,
                                        const TrainingPosition& position);

// Writes TensorBoard events. Preview images show the scan under the labels only if `should_show_scans`.
TrainingObserver make_tensorboard_observer(const fs::path& output_directory, bool should_show_scans,
                                           const LabelScheme& labels, const BatchConfig& batch_config,
                                           TrainingSession& session, const TrainingPosition& position);

// Collects timed spans and writes them in the Chrome trace event format, which Perfetto opens.
class TraceRecorder {
 public:
  enum Track : std::uint8_t { loop, layers };

  void add_span(Track track, std::string_view name, double seconds);  // call when the span ends
  void save(const fs::path& file) const;

 private:
  Stopwatch stopwatch_;
  Json events_ = Json::array();
  std::array<Index, 2> last_end_microseconds_{};  // end of each track's last span, in microseconds
};

}  // namespace nnunet
