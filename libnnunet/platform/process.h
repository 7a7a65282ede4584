// Child processes.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace nnunet {

std::filesystem::path get_executable_path();

// Runs `command_line` in a new session, so that Ctrl-C does not reach it, and returns its exit status. Sends
// it SIGUSR1 once `is_cancelled` returns true, and SIGTERM if this process dies.
int run_child_process(std::vector<std::string> command_line, const std::function<bool()>& is_cancelled);

}  // namespace nnunet
