#include "cli/console.h"

#include <algorithm>
#include <cstdio>

#include "cli/flag_hints.h"
#include "platform/system.h"

namespace nnunet {
namespace {

struct Console {
  std::mutex mutex;
  bool is_terminal = nnunet::is_terminal(stderr);
  bool is_bar_shown = false;
  Stopwatch progress_stopwatch;

  void erase_bar() {
    if (std::exchange(is_bar_shown, false)) std::fputs("\r\x1b[K", stderr);
  }
};

Console& get_console() {
  static Console instance;
  return instance;
}

// Replaces control characters, so that a file name cannot inject terminal escape sequences.
void print_line(std::FILE* stream, std::string_view text) {
  std::string line = substitute_flags(text);
  std::ranges::replace_if(
      line, [](unsigned char byte) { return (byte < ' ' && byte != '\n') || byte == 127; }, '?');
  const std::scoped_lock lock(get_console().mutex);
  get_console().erase_bar();
  std::fputs((line + '\n').c_str(), stream);
  std::fflush(stream);
}

void print_progress(const ProgressReport& report) {
  Console& state = get_console();
  const std::scoped_lock lock(state.mutex);
  if (report.completed_count >= report.total_count) return state.erase_bar();
  // If standard error is not a terminal, print a line every 30 seconds instead of a bar.
  if (std::min(report.elapsed_seconds, state.progress_stopwatch.get_elapsed_seconds()) <
      (state.is_terminal ? 0.2 : 30))
    return;
  state.progress_stopwatch = {};
  const double fraction =
      static_cast<double>(report.completed_count) / static_cast<double>(report.total_count);
  const auto remaining_seconds =
      static_cast<Index>(report.elapsed_seconds * (1 - fraction) / std::max(fraction, 1e-9));
  const std::string text = fmt::format("{} [{:20}] {}/{}, {}:{:02}:{:02} left", report.task_name,
                                       std::string(static_cast<std::size_t>(20 * fraction), '#'),
                                       report.completed_count, report.total_count, remaining_seconds / 3600,
                                       remaining_seconds / 60 % 60, remaining_seconds % 60);
  state.erase_bar();
  std::fputs((state.is_terminal ? text : text + '\n').c_str(), stderr);
  state.is_bar_shown = state.is_terminal;
}

}  // namespace

void attach_console(Context& context, bool should_show_progress) {
  context.on_log = [](std::string_view line) { print_line(stdout, line); };
  if (should_show_progress) context.on_progress = print_progress;
}

void print_error(std::string_view message) { print_line(stderr, message); }

}  // namespace nnunet
