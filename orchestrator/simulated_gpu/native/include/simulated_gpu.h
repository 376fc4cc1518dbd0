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
}
