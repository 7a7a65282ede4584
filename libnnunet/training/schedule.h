// The learning rate schedule and early stopping. Both are functions of the history and keep no state, so a
// resumed run behaves like an uninterrupted one.
#pragma once

#include "planning/recipe.h"
#include "training/history.h"

namespace nnunet {

// `budget_fraction` is the elapsed fraction of the time budget, or 0 if there is no budget.
double compute_learning_rate(const Recipe& recipe, const History& history, int epoch,
                             double budget_fraction = 0);

// Returns true if the last epoch was validated and its monitored metric is the best so far.
bool is_best_epoch(const ScheduleSettings& settings, const History& history);

bool should_stop_early(const ScheduleSettings& settings, const History& history);

}  // namespace nnunet
