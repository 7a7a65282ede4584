#include "platform/machine.h"

#include <tbb/info.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <ranges>
#include <string>

#include "base/text.h"
#include "platform/resource_limits.h"
#include "platform/system.h"

namespace nnunet {
namespace {

namespace fs = std::filesystem;

// Returns the integers at the start of `file`: none if it is missing or starts with "max".
std::vector<Index> read_integers(const fs::path& file) {
  std::ifstream stream(file);
  std::vector<Index> numbers;
  for (Index number = 0; stream >> number;) numbers.push_back(number);
  return numbers;
}

// This process's control groups and their ancestors, since a limit on any of them applies.
std::vector<fs::path> list_cgroup_directories() {
  std::vector<fs::path> cgroup_directories;
  std::ifstream stream("/proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(stream, id, ':') &&
                                          std::getline(stream, controllers, ':') &&
                                          std::getline(stream, path);) {
    fs::path cgroup_directory = fs::path("/sys/fs/cgroup") / controllers;
    cgroup_directories.push_back(cgroup_directory);
    for (const auto& component : fs::path(path).relative_path())
      cgroup_directories.push_back(cgroup_directory /= component);
  }
  return cgroup_directories;
}

// Returns nullopt unless the variable is a positive integer. To Slurm, 0 means no limit.
std::optional<Index> get_positive_variable(const char* name) {
  const int value = parse_integer(get_environment_variable(name)).value_or(0);
  return value > 0 ? std::optional<Index>(value) : std::nullopt;
}

// Returns entry SLURM_NODEID of the run-length encoded list in the variable `name`, such as "2(x3),1", or 1.
Index get_node_task_count(const char* name) {
  Index node_index = get_positive_variable("SLURM_NODEID").value_or(0);
  for (const auto range : std::views::split(get_environment_variable(name), ',')) {
    const std::string_view entry(range);
    const std::size_t repeat_offset = entry.find("(x");
    node_index -=
        repeat_offset == std::string_view::npos
            ? 1
            : parse_integer(entry.substr(repeat_offset + 2, entry.size() - repeat_offset - 3)).value_or(1);
    if (node_index < 0) return std::max(1, parse_integer(entry.substr(0, repeat_offset)).value_or(1));
  }
  return 1;
}

// The tasks that srun started on this node. They share its allocation, whether or not they are ranks of one
// job.
Index get_step_task_count() {
  if (!get_environment_variable("SLURM_STEP_TASKS_PER_NODE").empty())
    return get_node_task_count("SLURM_STEP_TASKS_PER_NODE");
  return ceil_div(get_positive_variable("SLURM_STEP_NUM_TASKS").value_or(1),
                  get_positive_variable("SLURM_STEP_NUM_NODES").value_or(1));
}

Index get_allocated_task_count() {
  return std::max({get_step_task_count(), get_node_task_count("SLURM_TASKS_PER_NODE"),
                   get_positive_variable("SLURM_NTASKS_PER_NODE").value_or(1)});
}

std::optional<Index> get_slurm_node_memory() {
  constexpr int kMebibyteShift = 20;
  constexpr Index kMaxMebibytes = Index{1} << 40;
  if (const auto mebibytes = get_positive_variable("SLURM_MEM_PER_NODE")) return *mebibytes << kMebibyteShift;
  const auto mebibytes_per_cpu = get_positive_variable("SLURM_MEM_PER_CPU");
  if (!mebibytes_per_cpu) return std::nullopt;
  const Index cpu_count =
      get_positive_variable("SLURM_CPUS_ON_NODE")
          .value_or(get_positive_variable("SLURM_CPUS_PER_TASK").value_or(1) * get_allocated_task_count());
  return std::min(*mebibytes_per_cpu * std::min<Index>(cpu_count, 1 << 20), kMaxMebibytes) << kMebibyteShift;
}

}  // namespace

int get_available_thread_count() { return get_thread_limit(1, 1); }

Index get_available_memory_bytes() { return get_memory_limit_bytes(1); }

int get_thread_limit(int local_rank_count, int cpu_sharer_count) {
  Index thread_count = tbb::info::default_concurrency();
  for (const auto& cgroup_directory : list_cgroup_directories()) {
    auto quota_and_period = read_integers(cgroup_directory / "cpu.max");
    for (const char* name : {"cpu.cfs_quota_us", "cpu.cfs_period_us"}) {
      for (const Index number : read_integers(cgroup_directory / name)) quota_and_period.push_back(number);
    }
    if (quota_and_period.size() == 2 && quota_and_period[0] > 0)
      thread_count = std::min(thread_count, ceil_div(quota_and_period[0], quota_and_period[1]));
  }
  thread_count /= cpu_sharer_count;
  // Each rank that srun starts is a Slurm task. The ranks that launch_ranks starts share one task's CPUs.
  if (const auto cpu_count = get_positive_variable("SLURM_CPUS_PER_TASK"))
    thread_count =
        std::min({thread_count, *cpu_count, *cpu_count * get_allocated_task_count() / local_rank_count});
  thread_count = std::min(thread_count, get_positive_variable("nnUNet_def_n_proc").value_or(thread_count));
  return static_cast<int>(std::max<Index>(thread_count, 1));
}

Index get_memory_limit_bytes(int local_rank_count) {
  Index limit_bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const auto& cgroup_directory : list_cgroup_directories()) {
    for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
      for (const Index cgroup_limit_bytes : read_integers(cgroup_directory / name))
        limit_bytes = std::min(limit_bytes, cgroup_limit_bytes);
    }
  }
  limit_bytes /= local_rank_count;
  if (const auto node_bytes = get_slurm_node_memory())
    limit_bytes =
        std::min(limit_bytes, *node_bytes / std::max<Index>(local_rank_count, get_step_task_count()));
  return limit_bytes;
}

}  // namespace nnunet
