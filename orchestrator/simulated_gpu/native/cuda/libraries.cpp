// cuBLAS, cuDNN and NVRTC, as far as torch needs an answer from them. build.py supplies their other functions.
//
// Their headers come in wheels of hundreds of megabytes, so we declare them ourselves. A function names
// its arguments only up to the last that it reads, which C's calling convention allows.
#include "simulator.h"

using namespace sim;

namespace {

struct BlasHandle {
  cudaStream_t stream = nullptr;
};

struct MatrixLayout {
  uint64_t rows;
  uint64_t columns;
  uint64_t batch = 1;
};

constexpr int kBatchCountAttribute = 5;  // CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT

int multiply(cudaStream_t stream, uint64_t m, uint64_t n, uint64_t k, uint64_t batch) {
  launch({"gemm", {m, n, k}, batch}, stream);
  return 0;
}

}  // namespace

extern "C" {

// cuBLAS

using Unread = const void*;

int cublasCreate_v2(BlasHandle** handle) {
  *handle = new BlasHandle;
  return 0;
}

int cublasSetStream_v2(BlasHandle* handle, cudaStream_t stream) {
  handle->stream = stream;
  return 0;
}

int cublasSgemm_v2(BlasHandle* handle, int, int, int m, int n, int k) { return multiply(handle->stream, m, n, k, 1); }

int cublasDgemm_v2(BlasHandle* handle, int, int, int m, int n, int k) { return multiply(handle->stream, m, n, k, 1); }

int cublasGemmEx(BlasHandle* handle, int, int, int m, int n, int k) { return multiply(handle->stream, m, n, k, 1); }

int cublasSgemmStridedBatched(BlasHandle* handle, int, int, int m, int n, int k, Unread, Unread, int, int64_t, Unread,
                              int, int64_t, Unread, Unread, int, int64_t, int batch) {
  return multiply(handle->stream, m, n, k, batch);
}

int cublasGemmStridedBatchedEx(BlasHandle* handle, int, int, int m, int n, int k, Unread, Unread, int, int, int64_t,
                               Unread, int, int, int64_t, Unread, Unread, int, int, int64_t, int batch) {
  return multiply(handle->stream, m, n, k, batch);
}

int cublasLtMatrixLayoutCreate(MatrixLayout** layout, int, uint64_t rows, uint64_t columns) {
  *layout = new MatrixLayout{rows, columns};
  return 0;
}

int cublasLtMatrixLayoutSetAttribute(MatrixLayout* layout, int attribute, const void* value) {
  if (attribute == kBatchCountAttribute) layout->batch = *static_cast<const int32_t*>(value);
  return 0;
}

int cublasLtMatrixLayoutDestroy(MatrixLayout* layout) {
  delete layout;
  return 0;
}

int cublasLtMatmulAlgoGetHeuristic(Unread, Unread, Unread, Unread, Unread, Unread, Unread, int, Unread, int* found) {
  *found = 1;
  return 0;
}

int cublasLtMatmul(Unread, Unread, Unread, Unread, const MatrixLayout* left, Unread, Unread, Unread, Unread, Unread,
                   Unread, const MatrixLayout* result, Unread, Unread, size_t, cudaStream_t stream) {
  // The left matrix is m by k, or its transpose.
  uint64_t k = left->rows == result->rows ? left->columns : left->rows;
  return multiply(stream, result->rows, result->columns, k, result->batch);
}

size_t cublasLtGetVersion() { return CUDART_VERSION * 10; }

// cuDNN. Torch chooses kernels by its version. The operators that would call it are in torch/cudnn.cpp.

size_t cudnnGetVersion() { return CUDNN_VERSION; }

// The parts are the major version, the minor one and the patch level.
int cudnnGetProperty(int part, int* value) {
  const int parts[] = {CUDNN_VERSION / 10000, CUDNN_VERSION / 100 % 100, CUDNN_VERSION % 100};
  *value = parts[part];
  return 0;
}

size_t cudnnGetCudartVersion() { return CUDART_VERSION; }

const char* cudnnGetErrorString(int) {
  return "not supported on the simulated GPU. Set torch.backends.cudnn.enabled = False";
}

// NVRTC, with which torch compiles its rarer kernels. Every program compiles to one byte.

int nvrtcVersion(int* major, int* minor) {
  *major = CUDART_VERSION / 1000;
  *minor = CUDART_VERSION % 1000 / 10;
  return 0;
}

int nvrtcGetCUBINSize(Unread, size_t* bytes) {
  *bytes = 1;
  return 0;
}

int nvrtcGetPTXSize(Unread program, size_t* bytes) { return nvrtcGetCUBINSize(program, bytes); }
}
