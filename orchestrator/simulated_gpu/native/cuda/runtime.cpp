// The CUDA runtime's start, its errors, and what it says about the devices.
#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <vector>

#include "simulator.h"

namespace sim {
namespace {

struct Runtime {
  std::once_flag started;
  pid_t pid = 0;
  std::vector<int> visible;  // The index of each ordinal.
  std::atomic<bool> contexts[kMaxGpus] = {};
};

thread_local int ordinal_of_thread = 0;
thread_local cudaError_t last_error = cudaSuccess;

// Reads the variable that Gpu.describe writes.
Machine read_machine() {
  Machine gpu;
  const char* description = getenv("ORCHESTRATOR_SIMULATED_GPU_DESCRIPTION");
  std::istringstream fields(description ? description : "");
  fields >> gpu.count >> gpu.major >> gpu.minor >> gpu.multiprocessors >> gpu.threads_per_multiprocessor;
  fields >> gpu.shared_memory_kib >> gpu.clock_mhz >> gpu.memory_bytes >> gpu.context_bytes;
  fields >> gpu.memory_bytes_per_s >> gpu.host_bytes_per_s >> gpu.link_bytes_per_s;
  std::getline(fields >> std::ws, gpu.name);
  return gpu;
}

// Returns the index that an entry of CUDA_VISIBLE_DEVICES names, or -1.
int index_named(const std::string& entry) {
  for (int index = 0; index < machine().count; index++) {
    if (entry == std::to_string(index) || entry == uuid_of(index)) return index;
  }
  return -1;
}

std::vector<int> visible_indices() {
  std::vector<int> indices;
  const char* chosen = getenv("CUDA_VISIBLE_DEVICES");
  if (!chosen) {
    for (int index = 0; index < machine().count; index++) indices.push_back(index);
    return indices;
  }
  std::istringstream entries(chosen);
  for (std::string entry; std::getline(entries >> std::ws, entry, ',');) {
    int index = index_named(entry);
    if (index < 0) break;  // CUDA ignores all that follows an invalid entry.
    indices.push_back(index);
  }
  return indices;
}

// Loads the code in torch/, which gives small tensors their values. It fits only the torch it was compiled for.
void load_operators() {
  if (!dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD)) return;
  if (!dlopen(TORCH_CUDA_LIBRARY, RTLD_LAZY | RTLD_NOLOAD)) {
    fprintf(stderr, "The simulated GPU was compiled for another torch. Start it with this command's Python.\n");
    _exit(1);
  }
  if (!dlopen(OPERATORS_LIBRARY, RTLD_NOW)) {
    fprintf(stderr, "The simulated GPU cannot load its operators: %s\n", dlerror());
    _exit(1);
  }
}

cudaError_t check_ordinal(int ordinal) {
  START_OR_RETURN();
  int count = the<Runtime>().visible.size();
  return ordinal >= 0 && ordinal < count ? cudaSuccess : fail(cudaErrorInvalidDevice);
}

cudaDeviceProp properties_of(int ordinal) {
  const Machine& gpu = machine();
  cudaDeviceProp properties = {};
  snprintf(properties.name, sizeof properties.name, "%s", gpu.name.c_str());
  properties.uuid.bytes[15] = index_of(ordinal);
  properties.pciBusID = index_of(ordinal);
  properties.major = gpu.major;
  properties.minor = gpu.minor;
  properties.totalGlobalMem = gpu.memory_bytes;
  properties.multiProcessorCount = gpu.multiprocessors;
  properties.maxThreadsPerMultiProcessor = gpu.threads_per_multiprocessor;
  properties.sharedMemPerMultiprocessor = gpu.shared_memory_kib * 1024;
  // Since Ampere the driver keeps 1 KiB of each block's.
  properties.sharedMemPerBlockOptin = properties.sharedMemPerMultiprocessor - (gpu.major >= 8 ? 1024 : 0);

  // The rest is the same on every GPU in the table, or steers nothing but the size of a grid.
  properties.warpSize = 32;
  properties.maxThreadsPerBlock = 1024;
  properties.maxBlocksPerMultiProcessor = gpu.threads_per_multiprocessor / 64;
  properties.sharedMemPerBlock = 48 * 1024;
  properties.regsPerBlock = 65536;
  properties.regsPerMultiprocessor = 65536;
  properties.l2CacheSize = 40 << 20;
  properties.memoryBusWidth = 4096;
  properties.maxThreadsDim[0] = 1024;
  properties.maxThreadsDim[1] = 1024;
  properties.maxThreadsDim[2] = 64;
  properties.maxGridSize[0] = INT32_MAX;
  properties.maxGridSize[1] = 65535;
  properties.maxGridSize[2] = 65535;
  properties.unifiedAddressing = 1;
  return properties;
}

int attribute_of(const cudaDeviceProp& device, cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return device.major;
    case cudaDevAttrComputeCapabilityMinor: return device.minor;
    case cudaDevAttrMultiProcessorCount: return device.multiProcessorCount;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return device.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return device.maxBlocksPerMultiProcessor;
    case cudaDevAttrMaxThreadsPerBlock: return device.maxThreadsPerBlock;
    case cudaDevAttrMaxGridDimX: return device.maxGridSize[0];
    case cudaDevAttrMaxGridDimY: return device.maxGridSize[1];
    case cudaDevAttrMaxGridDimZ: return device.maxGridSize[2];
    case cudaDevAttrWarpSize: return device.warpSize;
    case cudaDevAttrMaxRegistersPerBlock: return device.regsPerBlock;
    case cudaDevAttrMaxRegistersPerMultiprocessor: return device.regsPerMultiprocessor;
    case cudaDevAttrMaxSharedMemoryPerBlock: return device.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return device.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return device.sharedMemPerMultiprocessor;
    case cudaDevAttrL2CacheSize: return device.l2CacheSize;
    case cudaDevAttrUnifiedAddressing: return device.unifiedAddressing;
    case cudaDevAttrClockRate: return machine().clock_mhz * 1000;
    case cudaDevAttrGlobalMemoryBusWidth: return device.memoryBusWidth;
    // In kHz, such that two transfers a cycle over that bus give the memory's bandwidth.
    case cudaDevAttrMemoryClockRate: return machine().memory_bytes_per_s / (2 * device.memoryBusWidth / 8) / 1000;
    default: return 0;  // Most others ask whether a feature is there.
  }
}

}  // namespace

const Machine& machine() {
  static const Machine* gpu = new Machine(read_machine());
  return *gpu;
}

std::string uuid_of(int index) {
  char uuid[48];
  snprintf(uuid, sizeof uuid, "GPU-00000000-0000-0000-0000-%012x", index);
  return uuid;
}

int index_of(int ordinal) { return the<Runtime>().visible.at(ordinal); }

int current_ordinal() { return ordinal_of_thread; }

cudaError_t start() {
  Runtime& runtime = the<Runtime>();
  std::call_once(runtime.started, [&] {
    runtime.pid = getpid();
    runtime.visible = visible_indices();
    if (!runtime.visible.empty()) load_operators();
  });
  if (runtime.pid != getpid()) return fail(cudaErrorInitializationError);
  return runtime.visible.empty() ? fail(cudaErrorNoDevice) : cudaSuccess;
}

cudaError_t fail(cudaError_t error) {
  last_error = error;
  return error;
}

void create_context() { the<Runtime>().contexts[index_of(current_ordinal())] = true; }

bool has_context(int index) { return the<Runtime>().pid == getpid() && the<Runtime>().contexts[index]; }

}  // namespace sim

using namespace sim;

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  START_OR_RETURN();
  *count = the<Runtime>().visible.size();
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* ordinal) {
  START_OR_RETURN();
  *ordinal = ordinal_of_thread;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int ordinal) {
  if (cudaError_t error = check_ordinal(ordinal)) return error;
  ordinal_of_thread = ordinal;
  create_context();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int ordinal) {
  if (cudaError_t error = check_ordinal(ordinal)) return error;
  *properties = properties_of(ordinal);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int ordinal) {
  if (cudaError_t error = check_ordinal(ordinal)) return error;
  *value = attribute_of(properties_of(ordinal), attribute);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int length, int ordinal) {
  if (cudaError_t error = check_ordinal(ordinal)) return error;
  snprintf(id, length, "0000:%02X:00.0", index_of(ordinal));
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int ordinal, int peer) {
  *can = ordinal != peer;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

// These are CUDA's own words, which programs look for.
const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInitializationError: return "initialization error";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorInvalidResourceHandle: return "invalid resource handle";
    case cudaErrorNotReady: return "device not ready";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    default: return "operation not supported on the simulated GPU";
  }
}

const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }
}

DOES_NOTHING(cudaDeviceEnablePeerAccess)
DOES_NOTHING(cudaProfilerStart)
DOES_NOTHING(cudaProfilerStop)
