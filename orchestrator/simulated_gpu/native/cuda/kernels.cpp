// Kernel launches, and what each costs. A kernel takes time on its stream, and computes nothing.
#include <cstring>
#include <unordered_map>

#include "simulator.h"

using namespace sim;

namespace {

constexpr Seconds kShortestKernel = 2e-6;

// Returns how long a kernel keeps the device busy. Every launch but a sleep is priced here, and so far all alike.
Seconds price(const Kernel&) { return kShortestKernel; }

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

void sim::launch(const Kernel& kernel, cudaStream_t stream) { enqueue(stream, price(kernel)); }

extern "C" {

void simulated_gpu_launch(const char* name, cudaStream_t stream) { launch({name}, stream); }

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3, void** arguments, size_t, cudaStream_t stream) {
  START_OR_RETURN();
  const char* name = name_of(function);
  if (strstr(name, "spin_kernel")) {  // This is torch.cuda._sleep, whose argument counts cycles.
    int64_t cycles = *static_cast<int64_t*>(arguments[0]);
    enqueue(stream, cycles / (machine().clock_mhz * 1e6));
  } else {
    launch({name, {grid.x, grid.y, grid.z}}, stream);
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
  attributes->binaryVersion = machine().major * 10 + machine().minor;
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
