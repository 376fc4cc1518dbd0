// Kernel launches, and what each costs. A kernel takes time on its stream, and computes nothing.
//
// All take the same short time, unless prices are on: then the operator that launched them is priced as a whole.
#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <unordered_map>
#include <utility>

#include "simulator.h"

using namespace sim;

namespace {

constexpr Seconds kShortestKernel = 2e-6;

// It is told of a launch that no priced operator made, with the file of the code that made it, if that is known.
using StrayHandler = void (*)(const char* kernel, const char* library);
std::atomic<StrayHandler> on_stray = nullptr;

thread_local HeldLaunches* held_launches = nullptr;
std::atomic<Seconds> computed = 0;

void report_stray(const Kernel& kernel) {
  OwnTime own_time;
  Dl_info code = {};
  if (kernel.function) dladdr(kernel.function, &code);
  on_stray.load()(kernel.name, code.dli_fname ? code.dli_fname : "");
}

// The name of each kernel, by the address of the host function that launches it.
struct Names {
  std::mutex mutex;
  std::unordered_map<const void*, const char*> by_function;
};

const char* name_of(const void* function) {
  Names& names = the<Names>();
  Lock lock(names.mutex);
  auto entry = names.by_function.find(function);
  return entry == names.by_function.end() ? "unknown" : entry->second;
}

// What stands between <<< and >>>. Compiled code pushes it, and pops it again just before the launch.
struct Configuration {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  cudaStream_t stream;
};
thread_local Configuration configuration;

}  // namespace

namespace sim {

bool is_pricing() { return on_stray != nullptr; }

bool hold(cudaStream_t stream) {
  if (!held_launches) return false;
  held_launches->count++;
  held_launches->stream = stream;
  return true;
}

void compute(cudaStream_t stream, Seconds duration) {
  if (!simulated_gpu_is_capturing()) computed += duration;
  enqueue(stream, duration);
}

void launch(const Kernel& kernel, cudaStream_t stream) {
  if (hold(stream)) return;
  if (is_pricing()) report_stray(kernel);
  compute(stream, kShortestKernel);
}

}  // namespace sim

extern "C" {

void simulated_gpu_start_pricing(StrayHandler handler) { on_stray = handler; }

HeldLaunches* simulated_gpu_hold_launches(HeldLaunches* held) { return std::exchange(held_launches, held); }

void simulated_gpu_queue(cudaStream_t stream, double device_s, double host_s) {
  pass(host_s);
  compute(stream, device_s);
}

// Gives the time, and then for how long so far the host has waited, the device has computed, and it or a link was busy.
void simulated_gpu_totals(double* totals) {
  totals[0] = now();
  totals[1] = waited_seconds();
  totals[2] = computed;
  totals[3] = queued_seconds(index_of(current_ordinal()));
}

void simulated_gpu_launch(const char* name, cudaStream_t stream) { launch({name}, stream); }

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3, void** arguments, size_t, cudaStream_t stream) {
  START_OR_RETURN();
  const char* name = name_of(function);
  if (strstr(name, "spin_kernel")) {  // This is torch.cuda._sleep, whose argument counts cycles.
    int64_t cycles = *static_cast<int64_t*>(arguments[0]);
    Seconds duration = cycles / (machine().clock_mhz * 1e6);
    // On a side stream, it stands for a rehearsed collective.
    stream ? enqueue(stream, duration) : compute(stream, duration);
  } else {
    launch({name, {grid.x, grid.y, grid.z}, 1, function}, stream);
  }
  return cudaSuccess;
}

cudaError_t cudaLaunchCooperativeKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                                        size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(function, grid, block, arguments, shared_bytes, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* how, const void* function, void** arguments) {
  return cudaLaunchKernel(function, how->gridDim, how->blockDim, arguments, how->dynamicSmemBytes, how->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  // CUB refuses a version that torch was not compiled for. Ada runs Ampere's code, and Turing's is the oldest there.
  int capability = machine().major * 10 + machine().minor;
  attributes->binaryVersion = capability == 89 ? 86 : std::max(capability, 75);
  attributes->ptxVersion = attributes->binaryVersion;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int threads, size_t) {
  *blocks = machine().threads_per_multiprocessor / threads;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* function, int threads,
                                                                   size_t shared_bytes, unsigned) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, shared_bytes);
}

// The calls that nvcc writes into a program: to register its kernels when it is loaded, and to launch them.

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFunction(void**, const void* function, char*, const char* name) {
  Names& names = the<Names>();
  Lock lock(names.mutex);
  names.by_function[function] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  configuration = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  *grid = configuration.grid;
  *block = configuration.block;
  *shared_bytes = configuration.shared_bytes;
  *stream = configuration.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                               cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}
}

DOES_NOTHING(__cudaInitModule)
DOES_NOTHING(__cudaRegisterFatBinaryEnd)
DOES_NOTHING(__cudaRegisterVar)
DOES_NOTHING(__cudaUnregisterFatBinary)
DOES_NOTHING(cudaFuncSetAttribute)
