#include "training/schedule.h"

#include <numbers>

namespace nnunet {
namespace {

// Returns the negated validation loss or the EMA Dice, so higher is better. NaN if `epoch` was not validated.
double get_monitored_metric(const ScheduleSettings& settings, const EpochResult& epoch) {
  return !epoch.is_validated() ? NAN : settings.should_monitor_loss ? -epoch.validation_loss : epoch.ema_dice;
}

// Counts the plateaus: validated epochs that come at least `plateau_epochs` epochs after the last
// improvement, the previous plateau and the end of the warm-up.
int count_plateaus(const ScheduleSettings& settings, const History& history, int plateau_epochs) {
  double best_metric = -INFINITY;
  int plateau_count = 0;
  for (int epoch = 0, last_reset_epoch = 0; epoch < std::ssize(history); ++epoch) {
    const double metric = get_monitored_metric(settings, history[epoch]);
    const bool has_improved = metric > best_metric + settings.min_gain;
    const bool is_plateau = !has_improved && !std::isnan(metric) &&
                            epoch - std::max(last_reset_epoch, settings.warmup_epochs) >= plateau_epochs;
    if (has_improved) best_metric = metric;
    if (has_improved || is_plateau) last_reset_epoch = epoch;
    plateau_count += is_plateau ? 1 : 0;
  }
  return plateau_count;
}

}  // namespace

double compute_learning_rate(const Recipe& recipe, const History& history, int epoch,
                             double budget_fraction) {
  const ScheduleSettings& settings = recipe.schedule;
  const double initial_learning_rate = recipe.optimizer.learning_rate, warmup_epochs = settings.warmup_epochs;
  const double effective_epoch = std::max<double>(epoch, budget_fraction * recipe.epochs);
  if (effective_epoch < warmup_epochs)
    return initial_learning_rate * std::min(1.0, (effective_epoch + 1) / warmup_epochs);
  if (settings.kind == ScheduleSettings::Kind::plateau)
    return initial_learning_rate *
           std::pow(settings.plateau_factor, count_plateaus(settings, history, settings.plateau_epochs));
  const double decay_progress =
      std::min(1.0, (effective_epoch - warmup_epochs) / std::max(1.0, recipe.epochs - warmup_epochs));
  return initial_learning_rate * (settings.kind == ScheduleSettings::Kind::cosine
                                      ? (1 + std::cos(std::numbers::pi * decay_progress)) / 2
                                      : std::pow(1 - decay_progress, 0.9));
}

bool is_best_epoch(const ScheduleSettings& settings, const History& history) {
  const double last_metric = get_monitored_metric(settings, history.back());
  return !std::isnan(last_metric) &&
         std::none_of(history.begin(), history.end() - 1, [&](const EpochResult& epoch) {
           return get_monitored_metric(settings, epoch) >= last_metric;
         });
}

bool should_stop_early(const ScheduleSettings& settings, const History& history) {
  return settings.early_stopping_epochs > 0 &&
         count_plateaus(settings, history, settings.early_stopping_epochs) > 0;
}

}  // namespace nnunet
