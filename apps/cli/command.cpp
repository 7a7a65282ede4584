#include "cli/command.h"

#include <fmt/ranges.h>
#include <algorithm>
#include <cstdio>
#include "distributed/launch.h"

#include "base/version.h"
#include "cli/console.h"
#include "platform/system.h"

namespace nnunet {
namespace {

constexpr int kExitFailure = 1, kExitUsageError = 2,
              kExitInterrupted = 75;  // 75 is EX_TEMPFAIL: rerun to resume

Index parse_memory_bytes(const std::string& text) {
  char* number_end = nullptr;
  const double number = std::strtod(text.c_str(), &number_end);
  std::string unit = number_end;
  if (unit.ends_with('B')) unit.pop_back();
  require(number > 0 && number < 1e6 && (unit.empty() || unit == "G" || unit == "M"),
          "--memory takes a size such as 8G or 500M, not {:?}", text);
  return static_cast<Index>(number * (unit == "M" ? 1e6 : 1e9));
}

}  // namespace

Command::Command(std::string summary) : summary_(std::move(summary)) {}

Command& Command::add_overwrite_option(bool& target) {
  return add_option("--overwrite", target,
                    "also replace files that this command did not write, or that were edited");
}

Command& Command::add_worker_option(const std::string& flags) {
  return add_option(flags, worker_counts_, "use at most this many threads");
}

Command& Command::enable_ranks(std::function<int()> get_rank_count) {
  get_rank_count_ = std::move(get_rank_count);
  return *this;
}

Context Command::make_context(const std::string& job_key) {
  Context context{.verbose = verbose_, .cancel_flag = &install_interrupt_handlers()};
  if (get_rank_count_ && is_multi_rank_launch()) communicator_ = initialize_communicator(context, job_key);
  if (!worker_counts_.empty())
    context.thread_count = std::clamp(std::ranges::max(worker_counts_), 1, context.thread_count);
  context.thread_count = thread_count_.value_or(context.thread_count);
  require(context.thread_count >= 1 && context.thread_count <= 4096,
          "--threads must be from 1 to 4096, not {}", context.thread_count);
  if (!memory_argument_.empty()) context.memory_budget_bytes = parse_memory_bytes(memory_argument_);
  if (context.communicator->is_root()) attach_console(context, !is_progress_disabled_);
  return context;
}

int Command::run(int argc, char** argv, const std::function<void(const Context&)>& job) {
  const std::string program_name = fs::path(argv[0]).filename().string();
  add_option("--threads", thread_count_,
             "threads for all work (default: what CPU affinity, the cgroup and Slurm allow)");
  add_option("--memory", memory_argument_,
             "memory budget, such as 8G (default: what the machine, the cgroup and Slurm allow)");
  add_option("--verbose", verbose_, "name each case as it is done");
  add_option("--no_pbar --disable_progress_bar", is_progress_disabled_, "show no progress");
  add_option("--version", is_version_requested_, "print the version and the back ends");
  add_option("-h --help", is_help_requested_, "print this help");
  const std::span arguments = std::span(argv, argc).subspan(1);
  int status = kExitUsageError;
  Context context;
  std::string error_message;
  try {
    parse_arguments(arguments);
    if (is_help_requested_) print_help(program_name);
    if (is_version_requested_)
      fmt::println("{} {}\nBack ends: {}", program_name, get_version(), get_backend_names());
    if (is_help_requested_ || is_version_requested_) return 0;
    context = make_context(fmt::format("{}", fmt::join(arguments, "\n")));
    status = kExitFailure;
    if (const int rank_count = get_rank_count_ && !communicator_ ? get_rank_count_() : 1; rank_count > 1)
      return launch_ranks(context, rank_count, arguments);
    context.run([&] { job(context); });
    return 0;
  } catch (const Cancelled&) {
    std::tie(error_message, status) = std::pair("interrupted", kExitInterrupted);
  } catch (const std::exception&) {
    const Error error = get_current_error();
    error_message =
        fmt::format("{}: {}{}", error.get_code() == ErrorCode::internal ? "internal error" : "error",
                    error.what(), status == kExitUsageError ? " (see --help)" : "");
  }
  print_error(fmt::format("{}{}: {}", program_name,
                          communicator_ ? fmt::format(", rank {}", communicator_->rank) : "", error_message));
  context.communicator->abort(status);
  return status;
}

}  // namespace nnunet
