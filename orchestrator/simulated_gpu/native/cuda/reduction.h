// The arithmetic of NCCL's reductions.
#pragma once

#include <cstddef>
#include <vector>

namespace sim {

// Both are numbered as in nccl.h.
enum class DataType : int {
  kInt8, kUint8, kInt32, kUint32, kInt64, kUint64, kFloat16, kFloat32, kFloat64, kBfloat16, kFloat8e4m3, kFloat8e5m2
};
enum class Operation : int { kSum, kProduct, kMax, kMin, kAverage };

size_t width_of(DataType type);
long double read_element(const void* array, size_t position, DataType type);

// Combines the arrays element by element into `result`, and multiplies that by `scale`.
void reduce(const std::vector<const char*>& arrays, size_t count, DataType type, Operation operation, double scale,
            void* result);

}  // namespace sim
