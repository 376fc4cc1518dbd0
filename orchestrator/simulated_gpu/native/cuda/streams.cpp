// Streams, events and CUDA graphs: the device's timeline, and the host's waits for it.
#include <algorithm>
#include <atomic>
#include <deque>
#include <thread>
#include <vector>

#include "simulator.h"

using namespace sim;

// A graph is only its duration. While it is captured, its streams count time from its start.
struct CUgraph_st {
  unsigned long long id = 0;
  Seconds duration = 0;
};

struct CUgraphExec_st {
  Seconds duration = 0;
};

struct CUstream_st {
  int ordinal = 0;
  int priority = 0;
  Seconds free_at = 0;
  std::deque<Seconds> pending;  // When each of the latest launches ends.
  cudaGraph_t capture = nullptr;
  Seconds captured = 0;
};

struct CUevent_st {
  int ordinal = 0;
  bool keeps_time = true;
  bool recorded = false;
  Seconds at = 0;
  cudaGraph_t capture = nullptr;  // If it was recorded in one, `at` counts from that graph's start.
};

namespace {

// The driver holds about so many launches. One more blocks the host, which cannot run ahead without limit.
constexpr size_t kQueueDepth = 1024;

// The time that a GPU has been given work for, counted once where streams overlap.
struct Load {
  Seconds total = 0;
  Seconds until = 0;
};

struct Timeline {
  std::mutex mutex;
  std::vector<cudaStream_t> streams;
  cudaStream_t defaults[kMaxGpus] = {};  // By ordinal.
  Load loads[kMaxGpus];                  // By index.
  unsigned long long captures_begun = 0;
  std::atomic<int> captures_open = 0;
};

Timeline& timeline() { return the<Timeline>(); }

// This and `resolve` need the timeline's lock held.
cudaStream_t add_stream(int priority) {
  auto stream = new CUstream_st;
  stream->ordinal = current_ordinal();
  stream->priority = priority;
  timeline().streams.push_back(stream);
  return stream;
}

// Returns the stream behind a handle. Three constants stand for the current device's default stream.
CUstream_st& resolve(cudaStream_t handle) {
  if (handle && handle != cudaStreamLegacy && handle != cudaStreamPerThread) return *handle;
  cudaStream_t& stream = timeline().defaults[current_ordinal()];
  if (!stream) stream = add_stream(0);
  return *stream;
}

CUevent_st snapshot(cudaEvent_t event) {
  Lock lock(timeline().mutex);
  return *event;
}

}  // namespace

namespace sim {

Seconds ready_at(cudaStream_t handle) {
  Lock lock(timeline().mutex);
  return std::max(now(), resolve(handle).free_at);
}

void enqueue(cudaStream_t handle, Seconds duration, Seconds not_before) {
  Seconds room_at = 0;
  {
    Lock lock(timeline().mutex);
    CUstream_st& stream = resolve(handle);
    if (stream.capture) {
      stream.captured += duration;
      return;
    }
    Seconds begins = std::max({now(), stream.free_at, not_before});
    stream.free_at = begins + duration;

    Load& load = timeline().loads[index_of(stream.ordinal)];
    load.total += std::max(0.0, stream.free_at - std::max(begins, load.until));
    load.until = std::max(load.until, stream.free_at);

    stream.pending.push_back(stream.free_at);
    if (stream.pending.size() > kQueueDepth) {
      room_at = stream.pending.front();
      stream.pending.pop_front();
    }
  }
  sleep_until(room_at);
}

Seconds busy_seconds(int index) {
  Lock lock(timeline().mutex);
  const Load& load = timeline().loads[index];
  Seconds still_queued = std::max(0.0, load.until - now());
  return load.total - still_queued;
}

Seconds queued_seconds(int index) {
  Lock lock(timeline().mutex);
  return timeline().loads[index].total;
}

}  // namespace sim

extern "C" {

// Streams

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  START_OR_RETURN();
  create_context();
  Lock lock(timeline().mutex);
  *stream = add_stream(priority);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  Lock lock(timeline().mutex);
  *priority = resolve(stream).priority;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  START_OR_RETURN();
  Lock lock(timeline().mutex);
  return resolve(stream).free_at > now() ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  START_OR_RETURN();
  cudaStreamCaptureStatus status;
  cudaStreamIsCapturing(stream, &status);
  if (status == cudaStreamCaptureStatusActive) return fail(cudaErrorStreamCaptureUnsupported);
  sleep_until(ready_at(stream));
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  START_OR_RETURN();
  Seconds idle_at = 0;
  {
    Lock lock(timeline().mutex);
    for (cudaStream_t stream : timeline().streams) {
      if (stream->ordinal != current_ordinal()) continue;
      if (stream->capture) return fail(cudaErrorStreamCaptureUnsupported);
      idle_at = std::max(idle_at, stream->free_at);
    }
  }
  sleep_until(idle_at);
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  START_OR_RETURN();
  Seconds due = ready_at(stream);
  std::thread([=] {
    while (now() < due) std::this_thread::sleep_for(std::chrono::microseconds(50));  // The host is not waiting.
    function(argument);
  }).detach();
  return cudaSuccess;
}

// Events

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  START_OR_RETURN();
  *event = new CUevent_st{current_ordinal(), !(flags & cudaEventDisableTiming)};
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  START_OR_RETURN();
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  START_OR_RETURN();
  Lock lock(timeline().mutex);
  const CUstream_st& stream = resolve(handle);
  if (stream.ordinal != event->ordinal) return fail(cudaErrorInvalidResourceHandle);
  event->recorded = true;
  event->capture = stream.capture;
  event->at = stream.capture ? stream.captured : std::max(now(), stream.free_at);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return snapshot(event).at > now() ? cudaErrorNotReady : cudaSuccess; }

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  sleep_until(snapshot(event).at);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t first, cudaEvent_t second) {
  Lock lock(timeline().mutex);
  for (cudaEvent_t event : {first, second}) {
    bool has_time = event->recorded && event->keeps_time && !event->capture;
    if (!has_time || event->ordinal != first->ordinal) return fail(cudaErrorInvalidResourceHandle);
    if (event->at > now()) return cudaErrorNotReady;
  }
  *milliseconds = (second->at - first->at) * 1000;
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  Lock lock(timeline().mutex);
  CUstream_st& stream = resolve(handle);
  if (!event->capture) {
    stream.free_at = std::max(stream.free_at, event->at);
  } else if (timeline().captures_open) {  // Waiting for a captured event draws the stream into that capture.
    stream.capture = event->capture;
    stream.captured = std::max(stream.captured, event->at);
  }
  return cudaSuccess;
}

// Graphs

bool simulated_gpu_is_capturing() { return timeline().captures_open > 0; }

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode) {
  START_OR_RETURN();
  Lock lock(timeline().mutex);
  resolve(handle).capture = new CUgraph_st{++timeline().captures_begun};
  timeline().captures_open++;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  Lock lock(timeline().mutex);
  *graph = resolve(handle).capture;
  if (!*graph) return fail(cudaErrorInvalidValue);
  (*graph)->duration = resolve(handle).captured;
  for (cudaStream_t stream : timeline().streams) {
    if (stream->capture != *graph) continue;
    stream->capture = nullptr;
    stream->captured = 0;
  }
  timeline().captures_open--;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  Lock lock(timeline().mutex);
  cudaGraph_t capture = resolve(handle).capture;
  *status = capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (id) *id = capture ? capture->id : 0;
  if (graph) *graph = capture;
  if (dependencies) *dependencies = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

// Torch only asks whether the graph is empty.
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = graph->duration > 0 ? 1 : 0;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  *executable = new CUgraphExec_st{graph->duration};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  START_OR_RETURN();
  compute(stream, executable->duration);
  return cudaSuccess;
}
}

// Streams and graphs are few and small, and events may still point at them, so they are never freed.
DOES_NOTHING(cudaStreamDestroy)
DOES_NOTHING(cudaGraphDestroy)
DOES_NOTHING(cudaGraphExecDestroy)
DOES_NOTHING(cudaThreadExchangeStreamCaptureMode)
