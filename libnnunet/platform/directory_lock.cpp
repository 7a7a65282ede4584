#include "platform/directory_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <condition_variable>
#include <csignal>
#include <fstream>
#include <random>
#include <ranges>

#include "base/error.h"
#include "base/stopwatch.h"
#include "base/text.h"
#include "platform/system.h"

namespace nnunet {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view kMarkerPrefix = ".nnunet-lock.";
constexpr auto kHeartbeatPeriod = 1s, kHeartbeatTimeout = 10s;
constexpr int kAttemptCount = 4;

// A marker's file name is kMarkerPrefix followed by these fields and a nonce, separated by dots.
struct Marker {
  std::string resource, group, slot, host, pid;

  bool conflicts_with(const Marker& other) const {
    return resource == other.resource && (group != other.group || slot == other.slot);
  }
};

std::optional<Marker> parse_marker(const fs::path& file) {
  const std::string name = file.filename().string();
  if (!name.starts_with(kMarkerPrefix)) return std::nullopt;
  const auto fields = std::ranges::to<std::vector<std::string>>(
      std::views::split(std::string_view(name).substr(kMarkerPrefix.size()), '.'));
  if (fields.size() != 6) return std::nullopt;
  return Marker{fields[0], fields[1], fields[2], fields[3], fields[4]};
}

// Equal for processes that share a kernel and a PID namespace.
std::string get_host_id() {
  std::string boot_id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot_id;
  std::error_code ignored_error;
  return compute_digest(boot_id + get_host_name() +
                        fs::read_symlink("/proc/self/ns/pid", ignored_error).string());
}

// Opens the file, which makes a network file system refresh its attributes. Returns nullopt if it is missing.
std::optional<std::pair<time_t, long>> read_modification_time(const fs::path& file) {
  const int descriptor = open(file.c_str(), O_RDONLY | O_CLOEXEC);
  struct stat status{};
  const bool file_exists = (descriptor >= 0 ? fstat(descriptor, &status) : stat(file.c_str(), &status)) == 0;
  if (descriptor >= 0) close(descriptor);
  if (!file_exists) return std::nullopt;
  return std::pair(status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
}

bool has_heartbeat(const fs::path& file) {
  const auto initial_time = read_modification_time(file);
  for (auto elapsed_time = 0ms; initial_time && elapsed_time < kHeartbeatTimeout; elapsed_time += 100ms) {
    std::this_thread::sleep_for(100ms);
    if (const auto current_time = read_modification_time(file); current_time != initial_time)
      return current_time.has_value();
  }
  return false;
}

bool is_holder_alive(const fs::path& file, const Marker& marker, const std::string& local_host_id) {
  const int descriptor = open(file.c_str(), O_RDONLY | O_CLOEXEC);
  const int error_number = descriptor >= 0 && flock(descriptor, LOCK_SH | LOCK_NB) == 0 ? 0 : errno;
  if (descriptor >= 0) close(descriptor);
  if (error_number == EWOULDBLOCK) return true;
  if (error_number == ENOENT) return false;
  // Some cluster file systems keep flock local to each host.
  if (marker.host != local_host_id) return has_heartbeat(file);
  const int pid = parse_integer(marker.pid).value_or(0);
  return error_number != 0 && pid > 0 && (kill(pid, 0) == 0 || errno == EPERM);
}

// Also removes the conflicting markers of dead processes.
bool has_conflict(const fs::path& local_marker_path) {
  const Marker local_marker = *parse_marker(local_marker_path);
  for (const fs::path& file : fs::directory_iterator(local_marker_path.parent_path())) {
    const std::optional<Marker> marker = parse_marker(file);
    if (!marker || file == local_marker_path || !marker->conflicts_with(local_marker)) continue;
    if (is_holder_alive(file, *marker, local_marker.host)) return true;
    unlink(file.c_str());
  }
  return false;
}

}  // namespace

DirectoryLock::DirectoryLock(const fs::path& directory, std::string_view conflict_message,
                             const LockScope& scope)
    : directory_(directory) {
  std::random_device random_device;
  const std::string nonce = fmt::format("{:08x}", random_device());
  const std::string slot = scope.group.empty()  ? "all"
                           : scope.slot.empty() ? nonce
                                                : compute_digest(scope.slot);
  marker_path_ = directory / fmt::format("{}{}.{}.{}.{}.{}.{}", kMarkerPrefix, compute_digest(scope.resource),
                                         compute_digest(scope.group), slot, get_host_id(), getpid(), nonce);
  // Two processes that start together see each other's markers. Each removes its marker and retries after a
  // random delay.
  const Stopwatch stopwatch;
  for (int attempt = 0; attempt < kAttemptCount || stopwatch.get_elapsed_seconds() < scope.timeout_seconds;
       ++attempt) {
    if (attempt > 0) std::this_thread::sleep_for(random_device() % 40'000 * 1us);
    create_marker();
    if (!has_conflict(marker_path_)) return;
    remove_marker();
  }
  fail("{}: {}", directory.string(), conflict_message);
}

DirectoryLock::~DirectoryLock() {
  remove_marker();
  if (has_created_directory_) rmdir(directory_.c_str());
}

// The marker is renamed to `marker_path_` only after flock, so that no other process finds it unlocked.
void DirectoryLock::create_marker() {
  const std::string temporary_path = marker_path_.string() + ".new";
  // The last holder may remove the empty directory between these two calls.
  for (int attempt = 0; descriptor_ < 0 && attempt < kAttemptCount; ++attempt) {
    std::error_code error;
    has_created_directory_ |= fs::create_directories(directory_, error);
    require(!error, ErrorCode::system, "cannot create the directory {}: {}", directory_.string(),
            error.message());
    descriptor_ = open(temporary_path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  }
  check_write(descriptor_ >= 0, directory_);
  flock(descriptor_, LOCK_EX | LOCK_NB);  // if unsupported, others check the PID or the heartbeat
  if (rename(temporary_path.c_str(), marker_path_.c_str()) != 0) {
    const int error_number = errno;
    unlink(temporary_path.c_str());
    close(descriptor_);
    fail(ErrorCode::system, "cannot write {}: {}", directory_.string(),
         std::generic_category().message(error_number));
  }
  heartbeat_thread_ = std::jthread([descriptor = descriptor_](const std::stop_token& stop_token) {
    std::mutex mutex;
    std::condition_variable_any stop_condition;
    std::unique_lock lock(mutex);
    while (!stop_condition.wait_for(lock, stop_token, kHeartbeatPeriod,
                                    [&] { return stop_token.stop_requested(); }))
      futimens(descriptor, nullptr);
  });
}

void DirectoryLock::remove_marker() {
  heartbeat_thread_ = {};
  close(std::exchange(descriptor_, -1));
  unlink(marker_path_.c_str());
}

}  // namespace nnunet
