// A writer for TensorBoard event files. Each event is flushed immediately, so it is visible during training.
#pragma once

#include <fstream>

#include "report/canvas.h"

namespace nnunet {

class EventFile {
 public:
  // Creates a new event file. TensorBoard discards the events with step >= `first_step` in the older files of
  // `directory`.
  EventFile(const fs::path& directory, Index first_step);

  void add_scalar(Index step, const std::string& tag, double value);
  void add_image(Index step, const std::string& tag, const Canvas& canvas);

 private:
  template <class Populate>
  void write_event(Index step, Populate populate_event);

  std::ofstream stream_;
};

}  // namespace nnunet
