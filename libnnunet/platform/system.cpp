#include "platform/system.h"

#include <malloc.h>
#include <sched.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <bit>
#include <csignal>
#include <cstdlib>
#include <fstream>

namespace nnunet {

std::string get_host_name() {
  utsname system_info{};
  uname(&system_info);
  return system_info.nodename;
}

std::string get_cpu_name() {
  std::ifstream cpuinfo("/proc/cpuinfo");
  for (std::string line; std::getline(cpuinfo, line);) {
    if (line.starts_with("model name") && line.contains(": ")) return line.substr(line.find(": ") + 2);
  }
  return "";
}

unsigned get_user_id() { return getuid(); }

std::tm get_local_time() {
  const std::time_t now = std::time(nullptr);
  std::tm calendar_time{};
  return *localtime_r(&now, &calendar_time);
}

bool is_terminal(std::FILE* stream) { return isatty(fileno(stream)) != 0; }

CpuAffinity get_cpu_affinity() {
  cpu_set_t cpu_set{};
  sched_getaffinity(0, sizeof cpu_set, &cpu_set);
  return std::bit_cast<CpuAffinity>(cpu_set);
}

std::string_view get_environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

void set_environment_variable(const char* name, const std::string& value) { setenv(name, value.c_str(), 1); }

void release_free_memory() { malloc_trim(0); }

const std::atomic<bool>& install_interrupt_handlers() {
  static std::atomic<bool> is_interrupted = false;
  struct sigaction action = {};
  action.sa_handler = [](int signal) {
    // Other repeated signals do not exit, because schedulers repeat them while the checkpoint is being
    // written.
    if (is_interrupted.exchange(true) && signal == SIGINT) _Exit(128 + SIGINT);
  };
  action.sa_flags = SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM, SIGUSR1}) sigaction(signal, &action, nullptr);
  std::signal(SIGXFSZ, SIG_IGN);  // a write past the file size limit then fails with EFBIG
  return is_interrupted;
}

}  // namespace nnunet
