// NVML, which lists the machine's GPUs whatever CUDA_VISIBLE_DEVICES says, and never starts CUDA.
//
// Each process simulates its GPUs alone, so memory and utilization are those of the process that asks.
// A function that is missing here is reported by the bindings as one that an old driver lacks.
#include <algorithm>
#include <cmath>
#include <cstdio>

#include "simulator.h"

using namespace sim;

namespace {

enum Status { kSuccess = 0, kInvalidArgument = 2, kNotSupported = 3, kNotFound = 6 };

constexpr unsigned kPowerLimitMilliwatts = 400'000;

// What a handle points at. It keeps the last reading of utilization, from which the next one counts.
struct Device {
  Seconds read_at = now();
  Seconds busy_then = 0;
};

struct Devices {
  std::mutex mutex;
  Device all[kMaxGpus];
};

int index_of_handle(const Device* device) { return device - the<Devices>().all; }

struct MemoryInfo {
  unsigned long long total;
  unsigned long long free;
  unsigned long long used;
};

struct Utilization {
  unsigned gpu_percent;
  unsigned memory_percent;
};

Status write_text(char* buffer, unsigned length, const std::string& text) {
  snprintf(buffer, length, "%s", text.c_str());
  return kSuccess;
}

}  // namespace

extern "C" {

const char* nvmlErrorString(Status) { return "not supported on the simulated GPU"; }

Status nvmlSystemGetDriverVersion(char* version, unsigned length) { return write_text(version, length, "simulated"); }

Status nvmlSystemGetCudaDriverVersion_v2(int* version) {
  *version = CUDART_VERSION;
  return kSuccess;
}

Status nvmlDeviceGetCount_v2(unsigned* count) {
  *count = machine().count;
  return kSuccess;
}

Status nvmlDeviceGetHandleByIndex_v2(unsigned index, Device** device) {
  if (index >= static_cast<unsigned>(machine().count)) return kInvalidArgument;
  *device = &the<Devices>().all[index];
  return kSuccess;
}

Status nvmlDeviceGetHandleByUUID(const char* uuid, Device** device) {
  for (int index = 0; index < machine().count; index++) {
    if (uuid_of(index) == uuid) return nvmlDeviceGetHandleByIndex_v2(index, device);
  }
  return kNotFound;
}

Status nvmlDeviceGetHandleByPciBusId_v2(const char* id, Device** device) {
  unsigned bus = 0;
  if (sscanf(id, "%*x:%x", &bus) != 1) return kInvalidArgument;
  return nvmlDeviceGetHandleByIndex_v2(bus, device);
}

Status nvmlDeviceGetName(Device*, char* name, unsigned length) { return write_text(name, length, machine().name); }

Status nvmlDeviceGetUUID(Device* device, char* uuid, unsigned length) {
  return write_text(uuid, length, uuid_of(index_of_handle(device)));
}

Status nvmlDeviceGetCudaComputeCapability(Device*, int* major, int* minor) {
  *major = machine().major;
  *minor = machine().minor;
  return kSuccess;
}

Status nvmlDeviceGetMemoryInfo(Device* device, MemoryInfo* memory) {
  memory->total = machine().memory_bytes;
  memory->used = used_bytes(index_of_handle(device));
  memory->free = memory->total - memory->used;
  return kSuccess;
}

// Gives the share of the time since the last reading in which a kernel ran, rounded up.
Status nvmlDeviceGetUtilizationRates(Device* device, Utilization* utilization) {
  Lock lock(the<Devices>().mutex);
  Device reading = {now(), busy_seconds(index_of_handle(device))};
  double share = (reading.busy_then - device->busy_then) / (reading.read_at - device->read_at);
  *utilization = {static_cast<unsigned>(std::ceil(100 * std::clamp(share, 0.0, 1.0))), 0};
  *device = reading;
  return kSuccess;
}

Status nvmlDeviceGetP2PStatus(Device*, Device*, int, int* status) {
  *status = 0;  // NVML_P2P_STATUS_OK
  return kSuccess;
}

// Nobody else uses these GPUs, and nothing lowers their clocks.

Status nvmlDeviceGetComputeRunningProcesses(Device*, unsigned* count) {
  *count = 0;
  return kSuccess;
}

Status nvmlDeviceGetComputeRunningProcesses_v3(Device* device, unsigned* count) {
  return nvmlDeviceGetComputeRunningProcesses(device, count);
}

Status nvmlDeviceGetProcessUtilization() { return kNotFound; }

Status nvmlDeviceGetCurrentClocksEventReasons(Device*, unsigned long long* reasons) {
  *reasons = 0;
  return kSuccess;
}

Status nvmlDeviceGetPowerManagementDefaultLimit(Device*, unsigned* milliwatts) {
  *milliwatts = kPowerLimitMilliwatts;
  return kSuccess;
}

Status nvmlDeviceGetEnforcedPowerLimit(Device* device, unsigned* milliwatts) {
  return nvmlDeviceGetPowerManagementDefaultLimit(device, milliwatts);
}

// Torch insists on finding these.

Status nvmlDeviceGetNvLinkRemoteDeviceType() { return kNotSupported; }

Status nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNotSupported; }

Status nvmlDeviceGetGpuFabricInfoV() { return kNotSupported; }
}

DOES_NOTHING(nvmlInit)
DOES_NOTHING(nvmlInit_v2)
DOES_NOTHING(nvmlInitWithFlags)
DOES_NOTHING(nvmlShutdown)
