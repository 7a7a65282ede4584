// Streams, events and graphs, as one directed acyclic graph of tasks.
#include "emulation/streams.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <ranges>
#include <set>
#include <utility>
#include <vector>

namespace emulation {
namespace {

using Clock = std::chrono::steady_clock;

struct Task {
  std::function<void()> work;
  std::vector<std::shared_ptr<Task>> dependencies;
  long sequence_number = 0;
  bool is_done = false;
};
using TaskPointer = std::shared_ptr<Task>;

struct Capture {
  std::vector<TaskPointer> tasks;
  std::vector<cudaStream_t> streams;
};

thread_local std::shared_ptr<Capture> thread_capture;

TaskPointer make_task(std::function<void()> work, std::vector<TaskPointer> dependencies) {
  static long task_count = 0;
  std::erase(dependencies, nullptr);
  std::ranges::sort(dependencies, std::greater(), &Task::sequence_number);
  return std::make_shared<Task>(std::move(work), std::move(dependencies), ++task_count);
}

// Depth first, with the newest dependency first. A graph's tasks are kept for its next launch.
void run_task(const TaskPointer& root, bool is_reused) {
  for (std::vector stack{root}; !stack.empty() && root;) {
    const TaskPointer task = stack.back();
    const auto pending = std::ranges::find(task->dependencies, false, &Task::is_done);
    if (pending != task->dependencies.end()) {
      stack.push_back(*pending);
      continue;
    }
    stack.pop_back();
    if (!std::exchange(task->is_done, true) && task->work) task->work();
    if (!is_reused) *task = {.is_done = true};
  }
}

}  // namespace
}  // namespace emulation

struct CUstream_st {
  emulation::TaskPointer last_task, last_captured_task;
  std::shared_ptr<emulation::Capture> capture;
  int device = 0;
};

struct CUevent_st {
  bool has_timing = false;
  emulation::TaskPointer task;
  std::shared_ptr<emulation::Capture> capture;  // if it was last recorded in one
  std::shared_ptr<emulation::Clock::time_point> time;
};

struct CUgraph_st {
  std::vector<emulation::TaskPointer> tasks;
  emulation::TaskPointer last_task;
};

struct CUgraphExec_st {
  std::shared_ptr<const CUgraph_st> graph;
};

namespace emulation {
namespace {

// The other streams are non-blocking, so this one is independent of them.
CUstream_st default_stream;
CUstream_st destroyed_streams;  // their unfinished work
std::set<cudaStream_t> streams{&default_stream, &destroyed_streams};

CUstream_st& resolve(cudaStream_t stream) { return stream != nullptr ? *stream : default_stream; }

const TaskPointer& append_task(CUstream_st& stream, std::function<void()> work,
                               const TaskPointer& dependency = {}) {
  TaskPointer& last = stream.capture ? stream.last_captured_task : stream.last_task;
  last = make_task(std::move(work), {last, dependency});
  if (stream.capture) stream.capture->tasks.push_back(last);
  return last;
}

// Whether `last_task` depends on all of the capture's work.
bool is_joined(const Capture& capture, const TaskPointer& last_task) {
  std::set<const Task*> reached{last_task.get()};
  for (const TaskPointer& task : capture.tasks | std::views::reverse) {
    if (!reached.contains(task.get())) {
      if (task->work) return false;
      continue;
    }
    for (const TaskPointer& dependency : task->dependencies) reached.insert(dependency.get());
  }
  return true;
}

}  // namespace

std::unique_lock<std::recursive_mutex> lock_device() {
  static std::recursive_mutex mutex;
  return std::unique_lock(mutex);
}

void enqueue(cudaStream_t stream, std::function<void()> work) {
  const auto lock = lock_device();
  append_task(resolve(stream), std::move(work));
}

void synchronize_device() {
  const auto lock = lock_device();
  std::vector<TaskPointer> last_tasks;
  for (cudaStream_t stream : streams) last_tasks.push_back(stream->last_task);
  run_task(make_task({}, last_tasks), false);
}

bool is_on_current_device(cudaStream_t stream) {
  return stream == nullptr || stream->device == get_current_device();
}

bool is_thread_capturing() { return thread_capture != nullptr; }

}  // namespace emulation

using namespace emulation;

cudaError_t cudaDeviceSynchronize() {
  const auto lock = lock_device();
  if (std::ranges::any_of(streams, [](cudaStream_t stream) { return stream->capture != nullptr; })) {
    std::fputs("cudaDeviceSynchronize was called while a stream was capturing\n", stderr);
    std::abort();
  }
  synchronize_device();
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  if (flags != cudaStreamNonBlocking) return set_last_error(cudaErrorInvalidValue);
  const auto lock = lock_device();
  streams.insert(*stream = new CUstream_st{.device = get_current_device()});
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const auto lock = lock_device();
  append_task(destroyed_streams, {}, stream->last_task);
  if (stream->capture) std::erase(stream->capture->streams, stream);
  streams.erase(stream);
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const auto lock = lock_device();
  if (is_thread_capturing() || resolve(stream).capture)
    return set_last_error(cudaErrorStreamCaptureUnsupported);
  run_task(resolve(stream).last_task, false);
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event) {
  const auto lock = lock_device();
  CUstream_st& waiter = resolve(stream);
  if (!event->task) return cudaSuccess;
  if (event->capture && event->capture == thread_capture && !waiter.capture) {
    waiter.capture = event->capture;
    waiter.capture->streams.push_back(&waiter);
  }
  if (waiter.capture != event->capture) return set_last_error(cudaErrorStreamCaptureIsolation);
  append_task(waiter, {}, event->task);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st{.has_timing = flags != cudaEventDisableTiming};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const auto lock = lock_device();
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const auto lock = lock_device();
  std::function<void()> record_time;
  if (event->has_timing) {
    event->time = std::make_shared<Clock::time_point>();
    record_time = [time = event->time] { *time = Clock::now(); };
  }
  event->task = append_task(resolve(stream), record_time);
  event->capture = resolve(stream).capture;
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const auto lock = lock_device();
  if (is_thread_capturing() || event->capture) return set_last_error(cudaErrorStreamCaptureUnsupported);
  run_task(event->task, false);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const auto lock = lock_device();
  if (!start->time || !end->time || !start->task->is_done || !end->task->is_done)
    return set_last_error(cudaErrorInvalidValue);
  *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  const auto lock = lock_device();
  if (stream == nullptr || stream->capture || is_thread_capturing())
    return set_last_error(cudaErrorStreamCaptureUnsupported);
  stream->capture = thread_capture = std::make_shared<Capture>(Capture{.streams = {stream}});
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const auto lock = lock_device();
  if (!is_thread_capturing() || thread_capture->streams.front() != stream)
    return set_last_error(cudaErrorInvalidValue);
  const std::shared_ptr<Capture> capture = std::exchange(thread_capture, nullptr);
  const TaskPointer last_task = stream->last_captured_task;
  for (cudaStream_t member : capture->streams)
    *member = {.last_task = member->last_task, .device = member->device};
  if (!is_joined(*capture, last_task)) return set_last_error(cudaErrorStreamCaptureUnjoined);
  *graph = new CUgraph_st{std::move(capture->tasks), last_task};
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph) {
  *executable = new CUgraphExec_st{std::make_shared<CUgraph_st>(*graph)};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  if (!is_on_current_device(stream)) return set_last_error(cudaErrorInvalidDevice);
  enqueue(stream, [graph = executable->graph] {
    for (const TaskPointer& task : graph->tasks) task->is_done = false;
    run_task(graph->last_task, true);
  });
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}
