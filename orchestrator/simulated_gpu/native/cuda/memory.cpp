// Device memory and copies.
//
// Device memory is address space of the host's, which costs nothing until it is written. Only small
// tensors are, so 80 GB fit on a laptop. It is counted against the GPU's size, and does run out.
#include <cuda.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "simulator.h"

using namespace sim;

namespace {

constexpr size_t kPageBytes = 2 << 20;
constexpr Seconds kCopyLatency = 2e-6;
// The driver takes an upload of pageable memory up to this size into a buffer of its own, and returns at once.
constexpr size_t kMaxBufferedBytes = 64 << 10;
// The driver stages pageable memory through that buffer, at about the rate of one core's memcpy.
constexpr double kPageableBytesPerS = 10e9;

struct Region {
  cudaMemoryType type = cudaMemoryTypeUnregistered;
  size_t bytes = 0;
  int ordinal = 0;
};

struct Memory {
  std::mutex mutex;
  std::map<const char*, Region> regions;  // By their first address.
  size_t allocated[kMaxGpus] = {};        // By index.
};

Memory& memory() { return the<Memory>(); }

// Counts bytes against a GPU, or returns false if they don't fit.
bool take(int ordinal, size_t bytes) {
  Lock lock(memory().mutex);
  size_t& allocated = memory().allocated[index_of(ordinal)];
  if (bytes > machine().memory_bytes - machine().context_bytes - allocated) return false;
  allocated += bytes;
  return true;
}

void give_back(int ordinal, size_t bytes) {
  Lock lock(memory().mutex);
  memory().allocated[index_of(ordinal)] -= bytes;
}

void* map_addresses(size_t bytes) {
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (address == MAP_FAILED) return nullptr;
  madvise(address, bytes, MADV_NOHUGEPAGE);  // Otherwise writing one number could take 2 MB of the host's.
  return address;
}

void remember(const void* address, cudaMemoryType type, size_t bytes) {
  Lock lock(memory().mutex);
  memory().regions[static_cast<const char*>(address)] = {type, bytes, current_ordinal()};
}

Region forget(const void* address) {
  Lock lock(memory().mutex);
  auto entry = memory().regions.extract(static_cast<const char*>(address));
  return entry ? entry.mapped() : Region{};
}

Region region_around(const void* pointer) {
  auto address = static_cast<const char*>(pointer);
  Lock lock(memory().mutex);
  auto next = memory().regions.upper_bound(address);
  if (next == memory().regions.begin()) return {};
  const auto& [first, region] = *std::prev(next);
  return address < first + region.bytes ? region : Region{};
}

cudaError_t allocate(void** address, cudaMemoryType type, size_t bytes) {
  *address = nullptr;
  if (bytes == 0) return cudaSuccess;
  *address = map_addresses(bytes);
  if (!*address) return fail(cudaErrorMemoryAllocation);
  remember(*address, type, bytes);
  return cudaSuccess;
}

Seconds copy_seconds(const Region& to, const Region& from, size_t bytes) {
  double bytes_per_s = machine().host_bytes_per_s;
  if (to.type == cudaMemoryTypeDevice && from.type == cudaMemoryTypeDevice) {
    // Inside one GPU each byte is both read and written.
    bytes_per_s = to.ordinal == from.ordinal ? machine().memory_bytes_per_s / 2 : machine().link_bytes_per_s;
  } else if (is_pricing() && (to.type == cudaMemoryTypeUnregistered || from.type == cudaMemoryTypeUnregistered)) {
    bytes_per_s = std::min(bytes_per_s, kPageableBytesPerS);
  }
  return kCopyLatency + bytes / bytes_per_s;
}

// Queues a copy. One inside a GPU is part of its operator's work, if that is being priced.
void queue_copy(const Region& to, const Region& from, size_t bytes, cudaStream_t stream) {
  bool inside = to.type == cudaMemoryTypeDevice && from.type == cudaMemoryTypeDevice && to.ordinal == from.ordinal;
  if (!inside || !hold(stream)) compute(stream, copy_seconds(to, from, bytes));
}

// A piece of device memory that the driver hands out apart from any address.
struct Physical {
  int ordinal;
  size_t bytes;
};

}  // namespace

size_t sim::used_bytes(int index) {
  Lock lock(memory().mutex);
  return memory().allocated[index] + (has_context(index) ? machine().context_bytes : 0);
}

extern "C" {

cudaError_t cudaMalloc(void** address, size_t bytes) {
  START_OR_RETURN();
  create_context();
  if (!take(current_ordinal(), bytes)) return fail(cudaErrorMemoryAllocation);
  cudaError_t error = allocate(address, cudaMemoryTypeDevice, bytes);
  if (error) give_back(current_ordinal(), bytes);
  return error;
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  START_OR_RETURN();
  create_context();
  return allocate(address, cudaMemoryTypeHost, bytes);
}

cudaError_t cudaFree(void* address) {
  START_OR_RETURN();
  create_context();
  if (!address) return cudaSuccess;
  if (cudaError_t error = cudaDeviceSynchronize()) return error;
  Region region = forget(address);
  if (region.type == cudaMemoryTypeUnregistered) return fail(cudaErrorInvalidValue);
  if (region.type == cudaMemoryTypeDevice) give_back(region.ordinal, region.bytes);
  munmap(address, region.bytes);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* address) { return cudaFree(address); }

cudaError_t cudaHostRegister(void* address, size_t bytes, unsigned) {
  START_OR_RETURN();
  remember(address, cudaMemoryTypeHost, bytes);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  forget(address);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  START_OR_RETURN();
  create_context();
  *total = machine().memory_bytes;
  *free = *total - used_bytes(index_of(current_ordinal()));
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  START_OR_RETURN();
  Region region = region_around(address);
  *attributes = {};
  attributes->type = region.type;
  attributes->device = region.ordinal;
  if (region.type != cudaMemoryTypeUnregistered) attributes->devicePointer = const_cast<void*>(address);
  if (region.type != cudaMemoryTypeDevice) attributes->hostPointer = const_cast<void*>(address);
  return cudaSuccess;
}

// Copies. The bytes move at once, and the time passes on the stream.

cudaError_t cudaMemcpyAsync(void* destination, const void* source, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  START_OR_RETURN();
  Region to = region_around(destination);
  Region from = region_around(source);
  bool to_pageable = to.type == cudaMemoryTypeUnregistered;
  bool from_pageable = from.type == cudaMemoryTypeUnregistered;
  queue_copy(to, from, bytes, stream);

  if (!simulated_gpu_is_capturing()) {
    OwnTime own_time;
    if (bytes <= kMaxRealBytes) {
      memmove(destination, source, bytes);
    } else if (to_pageable) {
      memset(destination, 0, bytes);  // Otherwise the program would read whatever lay there.
    }
  }
  // Only pinned memory can be copied behind the host's back.
  bool blocks = to_pageable || (from_pageable && bytes > kMaxBufferedBytes);
  return blocks ? cudaStreamSynchronize(stream) : cudaSuccess;
}

cudaError_t cudaMemcpy(void* destination, const void* source, size_t bytes, cudaMemcpyKind kind) {
  if (cudaError_t error = cudaMemcpyAsync(destination, source, bytes, kind, nullptr)) return error;
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemcpyPeerAsync(void* destination, int, const void* source, int, size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemcpy2DAsync(void* destination, size_t destination_pitch, const void* source, size_t source_pitch,
                              size_t width, size_t rows, cudaMemcpyKind, cudaStream_t stream) {
  START_OR_RETURN();
  queue_copy(region_around(destination), region_around(source), width * rows, stream);
  if (width * rows > kMaxRealBytes || simulated_gpu_is_capturing()) return cudaSuccess;
  for (size_t row = 0; row < rows; row++) {
    memmove(static_cast<char*>(destination) + row * destination_pitch,
            static_cast<const char*>(source) + row * source_pitch, width);
  }
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t stream) {
  START_OR_RETURN();
  if (!hold(stream)) compute(stream, kCopyLatency + bytes / machine().memory_bytes_per_s);
  if (bytes <= kMaxRealBytes && !simulated_gpu_is_capturing()) memset(address, value, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemset(void* address, int value, size_t bytes) { return cudaMemsetAsync(address, value, bytes); }

// The driver's virtual memory, on which torch builds `expandable_segments`. Addresses are free; pieces count.

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
  void* reserved = nullptr;
  if (allocate(&reserved, cudaMemoryTypeDevice, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = reinterpret_cast<CUdeviceptr>(reserved);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
  forget(reinterpret_cast<void*>(address));
  munmap(reinterpret_cast<void*>(address), bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp* where,
                     unsigned long long) {
  if (!take(where->location.id, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = reinterpret_cast<CUmemGenericAllocationHandle>(new Physical{where->location.id, bytes});
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  auto piece = reinterpret_cast<Physical*>(handle);
  give_back(piece->ordinal, piece->bytes);
  delete piece;
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) {
  *bytes = kPageBytes;
  return CUDA_SUCCESS;
}
}

DOES_NOTHING(cuMemMap)
DOES_NOTHING(cuMemUnmap)
DOES_NOTHING(cuMemSetAccess)
