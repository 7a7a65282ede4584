#include "training/history.h"

#include "report/curves.h"

namespace nnunet {
namespace {

constexpr std::array<std::pair<const char*, double EpochResult::*>, 7> kSeriesMembers{
    {{"mean_fg_dice", &EpochResult::mean_dice},
     {"ema_fg_dice", &EpochResult::ema_dice},
     {"train_losses", &EpochResult::train_loss},
     {"val_losses", &EpochResult::validation_loss},
     {"lrs", &EpochResult::learning_rate},
     {"epoch_start_timestamps", &EpochResult::start_timestamp},
     {"epoch_end_timestamps", &EpochResult::end_timestamp}}};
constexpr const char* kDiceKey = "dice_per_class_or_region";

template <class Projection>
auto extract_series(const History& history, Projection projection) {
  std::vector<std::decay_t<std::invoke_result_t<Projection, EpochResult>>> values(history.size());
  std::ranges::transform(history, values.begin(), projection);
  return values;
}

}  // namespace

Json history_to_json(const History& history) {
  Json logging{{kDiceKey, extract_series(history, &EpochResult::class_dice)}};
  for (const auto& [key, member_pointer] : kSeriesMembers)
    logging[key] = extract_series(history, member_pointer);
  return logging;
}

History history_from_json(const Json& logging) {
  History history(get_json_member(logging, "epoch_end_timestamps").size());
  for (std::size_t epoch = 0; epoch < history.size(); ++epoch) {
    for (const auto& [key, member_pointer] : kSeriesMembers)
      history[epoch].*member_pointer = get_json_member(logging, key).at(epoch);
    history[epoch].class_dice = get_json_member(logging, kDiceKey).at(epoch).get<std::vector<double>>();
  }
  return history;
}

Panels make_history_panels(const History& history) {
  return {{{"training loss", extract_series(history, &EpochResult::train_loss)},
           {"validation loss", extract_series(history, &EpochResult::validation_loss)}},
          {{"pseudo dice", extract_series(history, &EpochResult::mean_dice)},
           {"moving average", extract_series(history, &EpochResult::ema_dice)}},
          {{"seconds per epoch", extract_series(history,
                                                [](const EpochResult& epoch) {
                                                  return epoch.end_timestamp - epoch.start_timestamp;
                                                })}},
          {{"learning rate", extract_series(history, &EpochResult::learning_rate)}}};
}

}  // namespace nnunet
