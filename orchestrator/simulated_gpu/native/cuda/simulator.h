// What the files of the stand-in libraries share.
//
// Nothing runs on the device, so it needs no thread. Each stream only knows when its queue will be
// empty. Queueing work moves that moment later, and a host sync sleeps until it has come.
#pragma once

#include <cuda_runtime_api.h>
#include <simulated_gpu.h>

#include <cstdint>
#include <mutex>
#include <string>

namespace sim {

constexpr int kMaxGpus = 64;

// A duration, or a moment on the monotonic clock, which all processes of a machine share.
using Seconds = double;

// runtime.cpp

// The GPUs that we claim to be: a row of the table in gpus.py, and how many there are.
struct Machine {
  int count = 0;
  int major = 0;
  int minor = 0;
  int multiprocessors = 0;
  int threads_per_multiprocessor = 0;
  int shared_memory_kib = 0;
  int clock_mhz = 0;
  size_t memory_bytes = 0;
  size_t context_bytes = 0;
  double memory_bytes_per_s = 0;
  double host_bytes_per_s = 0;
  double link_bytes_per_s = 0;
  std::string name;
};
const Machine& machine();

// A GPU's index counts all of the machine's, as NVML does. An ordinal counts only the visible ones.
std::string uuid_of(int index);
int index_of(int ordinal);
int current_ordinal();

// Starts CUDA at the first call. Returns an error if there is no visible GPU, or in a child forked since.
cudaError_t start();
// Keeps the error for cudaGetLastError, and returns it.
cudaError_t fail(cudaError_t error);
void create_context();
bool has_context(int index);

#define START_OR_RETURN() \
  if (cudaError_t error = sim::start()) return error

// clock.cpp

Seconds now();
// Has the host wait for the device.
void sleep_until(Seconds moment);
// Adds to the simulated time, without waiting.
void pass(Seconds duration);
// Returns how long the host has waited for the device so far.
Seconds waited_seconds();

// streams.cpp

// Returns when work that is queued now would begin.
Seconds ready_at(cudaStream_t stream);
// Queues work that takes so long, and begins no sooner than `not_before`.
void enqueue(cudaStream_t stream, Seconds duration, Seconds not_before = 0);
// Returns how long this process has kept the GPU of this index busy so far.
Seconds busy_seconds(int index);
// Returns the same, with the work that is still queued.
Seconds queued_seconds(int index);

// kernels.cpp

// One launch, by whatever route it came.
struct Kernel {
  const char* name;
  // The blocks of its grid. For a matrix product, its three sizes.
  uint64_t shape[3] = {1, 1, 1};
  // How many products a batched one holds.
  uint64_t batch = 1;
  // The host function that launched it, which tells whose code it is.
  const void* function = nullptr;
};
void launch(const Kernel& kernel, cudaStream_t stream);
// Queues the device's own work, as opposed to a link's.
void compute(cudaStream_t stream, Seconds duration);
// Counts a launch for the operator that is being priced, or returns false if there is none.
bool hold(cudaStream_t stream);
bool is_pricing();

// memory.cpp

// Returns what this process holds on the GPU of this index, its context included.
size_t used_bytes(int index);

// Returns the one object of a type. It is never destroyed, since torch calls CUDA while the process exits.
template <typename State>
State& the() {
  static State* state = new State;
  return *state;
}

using Lock = std::lock_guard<std::mutex>;

}  // namespace sim

// Defines a function of a library that has nothing to do here, whatever its arguments.
#define DOES_NOTHING(function)                           \
  extern "C" int nothing_##function() __asm__(#function); \
  int nothing_##function() { return 0; }
