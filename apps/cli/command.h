// The entry point that all executables share. A command declares its options, then calls the library.
#pragma once

#include <optional>
#include <variant>

#include "platform/files.h"
#include "runtime/context.h"

namespace nnunet {

class Command {
 public:
  using Target = std::variant<bool*, int*, double*, std::string*, fs::path*, std::optional<int>*,
                              std::optional<double>*, std::vector<std::string>*, std::vector<fs::path>*,
                              std::vector<int>*, std::vector<double>*>;

  explicit Command(std::string summary);

  // `flags` lists the option's spellings, separated by spaces, such as "-step_size" or "--c --continue". A
  // name without a leading dash is a positional argument. The initial value of `target` is the default.
  template <class T>
  Command& add_option(const std::string& flags, T& target, std::string help) {
    return register_option(flags, &target, std::move(help), false);
  }
  template <class T>
  Command& add_required_option(const std::string& flags, T& target, std::string help) {
    return register_option(flags, &target, std::move(help), true);
  }

  // Adds --overwrite, for a command that writes through outputs/output_directory.h.
  Command& add_overwrite_option(bool& target);

  // Adds an nnU-Net option for the number of worker processes, such as -np. It limits the thread count.
  Command& add_worker_option(const std::string& flags);

  // Lets the command run as several ranks: under mpirun or srun, or by launching `get_rank_count()` ranks.
  Command& enable_ranks(std::function<int()> get_rank_count);

  // Parses the arguments, runs `job` and prints any error. Returns the exit status.
  int run(int argc, char** argv, const std::function<void(const Context&)>& job);

 private:
  struct Option {
    std::vector<std::string> spellings;
    Target target;
    std::string help;
    bool is_required;

    bool is_positional() const { return !spellings[0].starts_with('-'); }
    bool is_flag() const { return std::holds_alternative<bool*>(target); }
    bool is_list() const;
  };

  Command& register_option(const std::string& flags, Target target, std::string help, bool is_required);
  std::vector<std::string> normalize_arguments(std::span<char* const> arguments) const;
  void parse_arguments(std::span<char* const> arguments);
  void print_help(const std::string& program_name) const;
  Context make_context(const std::string& job_key);

  std::string summary_;
  std::vector<Option> options_;
  std::optional<int> thread_count_;
  std::vector<int> worker_counts_;
  std::string memory_argument_;
  std::function<int()> get_rank_count_;
  std::unique_ptr<Communicator> communicator_;
  bool verbose_ = false, is_progress_disabled_ = false, is_help_requested_ = false,
       is_version_requested_ = false;
};

}  // namespace nnunet
