#include "platform/resource_limits.h"

#include <map>
#include <optional>

#include "helpers/helpers.h"

namespace nnunet {
namespace {

constexpr Index kMebibyte = 1 << 20;

// Starts without a scheduler's variables, and restores them afterwards.
class ResourceLimits : public testing::Test {
 protected:
  void SetUp() override {
    for (const char* name :
         {"SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU",
          "SLURM_NODEID", "SLURM_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE",
          "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_NODES", "nnUNet_def_n_proc"}) {
      const char* value = std::getenv(name);
      saved_variables_[name] = value != nullptr ? std::optional<std::string>(value) : std::nullopt;
      unsetenv(name);
    }
  }

  void TearDown() override {
    for (const auto& [name, value] : saved_variables_)
      value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
  }

 private:
  std::map<std::string, std::optional<std::string>> saved_variables_;
};

TEST_F(ResourceLimits, EnvironmentVariablesLimitThreadCount) {
  const int machine_thread_count = get_available_thread_count();
  for (const char* name : {"SLURM_CPUS_PER_TASK", "nnUNet_def_n_proc"}) {
    setenv(name, "1", 1);
    EXPECT_EQ(Context().thread_count, 1) << name;
    for (const char* value : {"100000", "0", "many"}) {
      setenv(name, value, 1);
      EXPECT_EQ(Context().thread_count, machine_thread_count) << name << "=" << value;
    }
    unsetenv(name);
  }
}

TEST_F(ResourceLimits, DividesCpusOnlyAmongRanksOfOneSlurmTask) {
  if (get_available_thread_count() < 2) GTEST_SKIP() << "needs two CPUs";
  setenv("SLURM_CPUS_PER_TASK", "2", 1);
  EXPECT_EQ(get_thread_limit(2, 1), 1);
  setenv("SLURM_STEP_TASKS_PER_NODE", "2", 1);
  EXPECT_EQ(get_thread_limit(2, 1), 2);
}

TEST_F(ResourceLimits, SlurmMemoryLimitIsDividedOnceAmongRanks) {
  const Index machine_bytes = get_available_memory_bytes();
  setenv("SLURM_MEM_PER_NODE", "0", 1);
  EXPECT_EQ(Context().memory_budget_bytes, machine_bytes);
  setenv("SLURM_MEM_PER_CPU", "50", 1);
  setenv("SLURM_CPUS_PER_TASK", "4", 1);
  EXPECT_EQ(Context().memory_budget_bytes, 200 * kMebibyte);
  setenv("SLURM_MEM_PER_NODE", "600", 1);
  EXPECT_EQ(Context().memory_budget_bytes, 600 * kMebibyte);
  EXPECT_EQ(get_memory_limit_bytes(2), 300 * kMebibyte);
  setenv("SLURM_STEP_TASKS_PER_NODE", "4(x2),3", 1);
  setenv("SLURM_NODEID", "2", 1);
  EXPECT_EQ(Context().memory_budget_bytes, 200 * kMebibyte);
  EXPECT_EQ(get_memory_limit_bytes(3), 200 * kMebibyte);
}

}  // namespace
}  // namespace nnunet
