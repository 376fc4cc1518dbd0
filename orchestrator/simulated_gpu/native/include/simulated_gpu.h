// What the stand-in libraries (cuda/) offer to the code that runs inside torch (torch/).
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

// Copies, fills and collectives move real bytes up to this size. Larger ones only take their time.
constexpr size_t kMaxRealBytes = 1 << 20;

extern "C" {
// Queues a kernel for an operator that we run in a library's place.
void simulated_gpu_launch(const char* name, cudaStream_t stream);

// Tells whether a CUDA graph is being captured, during which kernels are recorded and do not run.
bool simulated_gpu_is_capturing();

// The rest serves a process that prices its operators.

// The launches that one operator has made. They take no time until it is priced.
struct HeldLaunches {
  int count = 0;
  cudaStream_t stream = nullptr;
};
// Has this thread's launches counted in `held`, or with null queued as usual. Returns what held them before.
HeldLaunches* simulated_gpu_hold_launches(HeldLaunches* held);

// Queues priced work, and charges the host with the time that the real driver and libraries would take.
void simulated_gpu_queue(cudaStream_t stream, double device_s, double host_s);

// Returns the real time. Once prices are on, the simulated time differs from it.
double simulated_gpu_real_time();
// Takes the time since a real moment out of the simulated time, if prices are on.
void simulated_gpu_discount_since(double began);
}

// While this lives, the host works for the simulation and not for the program, so the time does not count.
class OwnTime {
 public:
  ~OwnTime() { simulated_gpu_discount_since(began_); }

 private:
  double began_ = simulated_gpu_real_time();
};
