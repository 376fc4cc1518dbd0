// Every type is reduced as a long double, which holds even a 64-bit integer exactly.
#include "reduction.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <stdexcept>

namespace sim {
namespace {

using Number = long double;

// A float of 16 bits: a sign, an exponent, and so many bits of fraction. Older compilers have no such type.
template <int kFractionBits>
struct ShortFloat {
  static constexpr int kOne = 1 << kFractionBits;
  static constexpr int kSign = 0x8000;
  static constexpr int kInfinity = kSign - kOne;
  static constexpr int kBias = kInfinity / kOne / 2;
  uint16_t bits;

  explicit ShortFloat(Number number) {
    int magnitude = std::isnan(number) ? kInfinity + kOne / 2 : kInfinity;
    if (number == 0) {
      magnitude = 0;
    } else if (std::isfinite(number)) {
      int exponent = std::max(std::ilogb(number), 1 - kBias);
      // The significand's leading one, if it has one, carries into the exponent's bits.
      int significand = std::lrint(std::ldexp(std::fabs(number), kFractionBits - exponent));
      magnitude = std::min((exponent + kBias - 1) * kOne + significand, kInfinity);
    }
    bits = std::signbit(number) ? kSign | magnitude : magnitude;
  }

  explicit operator Number() const {
    int magnitude = bits & ~kSign;
    if (magnitude > kInfinity) return NAN;
    int exponent = std::max(magnitude / kOne, 1);
    int significand = magnitude - (exponent - 1) * kOne;
    Number number = magnitude == kInfinity ? INFINITY : std::ldexp(1.0 * significand, exponent - kBias - kFractionBits);
    return bits & kSign ? -number : number;
  }
};

// Calls `use` with a null pointer to the C++ type of the elements.
template <typename Use>
auto with_type(DataType type, Use use) {
  switch (type) {
    case DataType::kInt8: return use(static_cast<int8_t*>(nullptr));
    case DataType::kUint8: return use(static_cast<uint8_t*>(nullptr));
    case DataType::kInt32: return use(static_cast<int32_t*>(nullptr));
    case DataType::kUint32: return use(static_cast<uint32_t*>(nullptr));
    case DataType::kInt64: return use(static_cast<int64_t*>(nullptr));
    case DataType::kUint64: return use(static_cast<uint64_t*>(nullptr));
    case DataType::kFloat16: return use(static_cast<ShortFloat<10>*>(nullptr));
    case DataType::kBfloat16: return use(static_cast<ShortFloat<7>*>(nullptr));
    case DataType::kFloat32: return use(static_cast<float*>(nullptr));
    case DataType::kFloat64: return use(static_cast<double*>(nullptr));
    default: throw std::runtime_error("the simulated GPU cannot reduce 8-bit floats");
  }
}

Number combine(Number left, Number right, Operation operation) {
  switch (operation) {
    case Operation::kProduct: return left * right;
    case Operation::kMax: return std::max(left, right);
    case Operation::kMin: return std::min(left, right);
    default: return left + right;
  }
}

}  // namespace

size_t width_of(DataType type) {
  if (type == DataType::kFloat8e4m3 || type == DataType::kFloat8e5m2) return 1;
  return with_type(type, [](auto* element) { return sizeof *element; });
}

Number read_element(const void* array, size_t position, DataType type) {
  return with_type(type, [&](auto* typed) {
    using Element = std::remove_pointer_t<decltype(typed)>;
    return static_cast<Number>(static_cast<const Element*>(array)[position]);
  });
}

void reduce(const std::vector<const char*>& arrays, size_t count, DataType type, Operation operation, double scale,
            void* result) {
  with_type(type, [&](auto* typed) {
    using Element = std::remove_pointer_t<decltype(typed)>;
    for (size_t position = 0; position < count; position++) {
      auto of_rank = [&](size_t rank) { return Number(reinterpret_cast<const Element*>(arrays[rank])[position]); };
      Number total = of_rank(0);
      for (size_t rank = 1; rank < arrays.size(); rank++) total = combine(total, of_rank(rank), operation);
      if (operation == Operation::kAverage) total /= arrays.size();
      static_cast<Element*>(result)[position] = Element(total * scale);
    }
  });
}

}  // namespace sim
