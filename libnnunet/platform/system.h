// Queries and settings of the host and of this process.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <ctime>
#include <string>
#include <string_view>

namespace nnunet {

std::string get_host_name();
std::string get_cpu_name();  // empty if unknown
unsigned get_user_id();
std::tm get_local_time();
bool is_terminal(std::FILE* stream);

// A bit mask of the CPUs that this process may run on.
using CpuAffinity = std::array<std::uint64_t, 16>;
CpuAffinity get_cpu_affinity();

std::string_view get_environment_variable(const char* name);  // empty if it is not set
void set_environment_variable(const char* name, const std::string& value);

// Returns freed heap memory to the operating system.
void release_free_memory();

// Makes SIGINT, SIGTERM and SIGUSR1 set the returned flag. A SIGINT after any of them exits at once. Only
// executables call this.
const std::atomic<bool>& install_interrupt_handlers();

}  // namespace nnunet
