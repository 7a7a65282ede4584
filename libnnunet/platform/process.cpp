#include "platform/process.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <thread>

#include "base/error.h"

namespace nnunet {

std::filesystem::path get_executable_path() { return std::filesystem::read_symlink("/proc/self/exe"); }

int run_child_process(std::vector<std::string> command_line, const std::function<bool()>& is_cancelled) {
  std::vector<char*> argv(command_line.size() + 1);
  std::ranges::transform(command_line, argv.begin(), [](std::string& argument) { return argument.data(); });
  const pid_t child_pid = fork();
  require(child_pid >= 0, ErrorCode::system, "cannot start {}: fork failed", command_line[0]);
  if (child_pid == 0) {
    setsid();
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    execv(argv[0], argv.data());
    _exit(127);
  }
  int status = 0;
  for (bool is_signal_sent = false; waitpid(child_pid, &status, WNOHANG) == 0;) {
    if (is_cancelled() && !std::exchange(is_signal_sent, true)) kill(child_pid, SIGUSR1);
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

}  // namespace nnunet
