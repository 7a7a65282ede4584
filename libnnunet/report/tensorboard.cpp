#include "report/tensorboard.h"

#include <absl/crc/crc32c.h>
#include <events.pb.h>

#include <bit>

namespace nnunet {
namespace {

double get_wall_time_seconds() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::string append_checksum(std::string_view bytes) {
  const std::array masked_crc{std::rotr(static_cast<std::uint32_t>(absl::ComputeCrc32c(bytes)), 15) +
                              0xa282ead8U};
  return std::string(bytes).append(as_byte_view(masked_crc));
}

}  // namespace

template <class Populate>
void EventFile::write_event(Index step, Populate populate_event) {
  events::Event event;
  event.set_wall_time(get_wall_time_seconds());
  event.set_step(step);
  populate_event(event);
  const std::string bytes = event.SerializeAsString();
  stream_ << append_checksum(as_byte_view(std::array<std::uint64_t, 1>{bytes.size()}))
          << append_checksum(bytes) << std::flush;
}

// TensorBoard reads event files in name order, so the name contains the current time.
EventFile::EventFile(const fs::path& directory, Index first_step) {
  fs::create_directories(directory);
  stream_.open(directory / fmt::format("events.out.tfevents.{:.6f}.nnunet", get_wall_time_seconds()),
               std::ios::binary);
  write_event(0, [](events::Event& event) { event.set_file_version("brain.Event:2"); });
  write_event(first_step, [](events::Event& event) { event.mutable_session()->set_status(1); });
}

void EventFile::add_scalar(Index step, const std::string& tag, double value) {
  if (std::isnan(value)) return;
  write_event(step, [&](events::Event& event) {
    events::Value& entry = *event.mutable_summary()->add_value();
    entry.set_tag(tag);
    entry.set_number(static_cast<float>(value));
  });
}

void EventFile::add_image(Index step, const std::string& tag, const Canvas& canvas) {
  write_event(step, [&](events::Event& event) {
    events::Value& entry = *event.mutable_summary()->add_value();
    entry.set_tag(tag);
    events::Image& image = *entry.mutable_image();
    image.set_height(static_cast<int>(canvas.get_height()));
    image.set_width(static_cast<int>(canvas.get_width()));
    image.set_channels(3);
    image.set_png(canvas.encode_png());
  });
}

}  // namespace nnunet
