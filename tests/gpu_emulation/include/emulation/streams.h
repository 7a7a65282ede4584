// The emulated device's work queue. Work runs as late as its dependencies allow, and independent work runs in
// the reverse of the order in which it was queued. So a missing dependency gives a wrong result every time.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <mutex>

namespace emulation {

// Device 0 has memory pools, and device 1 has none. They share one work queue.
inline constexpr int kDeviceCount = 2;
int get_current_device();

// Whether `stream` belongs to the current device, which a launch requires.
bool is_on_current_device(cudaStream_t stream);

// Guards all state of the emulation. Queued work runs while it is held.
std::unique_lock<std::recursive_mutex> lock_device();

// Adds `work` to a stream, or to the graph that the stream is capturing.
void enqueue(cudaStream_t stream, std::function<void()> work);

// Runs all work that is queued on any stream.
void synchronize_device();

// Whether the calling thread has begun a capture, during which it may not allocate or synchronise.
bool is_thread_capturing();

// Returns `error`, and keeps it for this thread's cudaGetLastError.
cudaError_t set_last_error(cudaError_t error);

}  // namespace emulation
