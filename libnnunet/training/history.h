// The metrics of each completed epoch. Checkpoints store them under nnU-Net's logging keys.
#pragma once

#include "formats/json.h"
#include "report/curves.h"

namespace nnunet {

struct EpochResult {
  double learning_rate = 0, train_loss = 0, validation_loss = NAN;
  std::vector<double> class_dice;          // per class, pooled over the validation patches; NaN if absent
  double mean_dice = NAN, ema_dice = NAN;  // ema_dice is the exponential moving average of mean_dice
  double start_timestamp = 0, end_timestamp = 0;  // Unix time in seconds

  bool is_validated() const { return !std::isnan(validation_loss); }
};

using History = std::vector<EpochResult>;

Json history_to_json(const History& history);
History history_from_json(const Json& logging);
Panels make_history_panels(const History& history);

}  // namespace nnunet
