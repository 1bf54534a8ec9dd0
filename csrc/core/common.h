// Element types and small helpers shared by the CPU and CUDA engines. Nothing in core/ uses torch.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define GRADOPS_INLINE __host__ __device__ __forceinline__
#else
#define GRADOPS_INLINE inline __attribute__((always_inline))
#endif

namespace gradops {

enum class Dtype : uint8_t { kFloat16, kBFloat16, kFloat32, kFloat64 };

constexpr int size_of(Dtype type) {
  switch (type) {
    case Dtype::kFloat16:
    case Dtype::kBFloat16:
      return 2;
    case Dtype::kFloat32:
      return 4;
    case Dtype::kFloat64:
      return 8;
  }
  __builtin_unreachable();
}

constexpr Dtype accumulation_type(Dtype type) {
  switch (type) {
    case Dtype::kFloat16:
    case Dtype::kBFloat16:
    case Dtype::kFloat32:
      return Dtype::kFloat32;
    case Dtype::kFloat64:
      return Dtype::kFloat64;
  }
  __builtin_unreachable();
}

// Storage only: each engine converts these with its own device's instructions.
struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class T>
struct Accumulation {
  using Type = float;
};
template <>
struct Accumulation<double> {
  using Type = double;
};
template <class T>
using Acc = typename Accumulation<T>::Type;

// Calls `visit` with a value of the C++ type that `type` names.
template <class Visitor>
auto with_dtype(Dtype type, Visitor&& visit) {
  switch (type) {
    case Dtype::kFloat16:
      return visit(Float16{});
    case Dtype::kBFloat16:
      return visit(BFloat16{});
    case Dtype::kFloat32:
      return visit(float{});
    case Dtype::kFloat64:
      return visit(double{});
  }
  __builtin_unreachable();
}

// Calls `visit` with an unsigned integer of `bytes` bytes, for code that only moves elements.
template <class Visitor>
auto with_element_size(int bytes, Visitor&& visit) {
  switch (bytes) {
    case 1:
      return visit(uint8_t{});
    case 2:
      return visit(uint16_t{});
    case 4:
      return visit(uint32_t{});
    default:
      return visit(uint64_t{});
  }
}

// The IEEE 754 fields that exact power-of-two scaling needs.
template <class A>
struct FloatLayout;
template <>
struct FloatLayout<float> {
  using Bits = uint32_t;
  static constexpr int kMantissaBits = 23;
  static constexpr Bits kExponentMask = 0x7f800000U;
  static constexpr Bits kOne = 0x3f800000U;
  static constexpr float kSmallestNormal = 0x1p-126F;
  static constexpr float kLargest = 0x1.fffffep127F;
};
template <>
struct FloatLayout<double> {
  using Bits = uint64_t;
  static constexpr int kMantissaBits = 52;
  static constexpr Bits kExponentMask = 0x7ff0000000000000U;
  static constexpr Bits kOne = 0x3ff0000000000000U;
  static constexpr double kSmallestNormal = 0x1p-1022;
  static constexpr double kLargest = 0x1.fffffffffffffp1023;
};

// Finite, so that the difference of two maxima is never NaN in a slice of -inf.
template <class A>
constexpr A kMaxOfNothing = -FloatLayout<A>::kLargest;

// int32 or int64 indices. The width is a run-time flag, which halves the number of kernels.
struct IndexArray {
  const void* data = nullptr;
  bool wide = false;

  GRADOPS_INLINE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
  GRADOPS_INLINE IndexArray from(int64_t i) const {
    return {static_cast<const char*>(data) + i * (wide ? 8 : 4), wide};
  }
};

// Checks the bounds of one line. If every line passes, the offsets rise from 0 to `entries`.
GRADOPS_INLINE bool offsets_are_valid(int64_t line, int64_t lines, int64_t begin, int64_t end,
                                      int64_t entries) {
  return begin >= 0 && begin <= end && end <= entries && (line > 0 || begin == 0) &&
         (line + 1 < lines || end == entries);
}

GRADOPS_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
GRADOPS_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
GRADOPS_INLINE constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
GRADOPS_INLINE constexpr int64_t larger(int64_t a, int64_t b) { return a < b ? b : a; }

// The size of equal pieces, each at most `most` (a multiple of `step`), that cover `total`.
constexpr int64_t even_piece(int64_t total, int64_t most, int64_t step = 1) {
  return round_up(ceil_div(total, ceil_div(total, most)), step);
}

constexpr int64_t power_of_two_above(int64_t n) {
  int64_t power = 1;
  while (power < n) power *= 2;
  return power;
}

constexpr int64_t power_of_two_below(int64_t n) { return power_of_two_above(larger(n, 1) + 1) / 2; }

constexpr int bits_for(int64_t count) { return __builtin_ctzll(power_of_two_above(count)); }

// The first i in [begin, end) for which `before(i)` is false; `end` if there is none.
template <class Predicate>
GRADOPS_INLINE int64_t partition_point(int64_t begin, int64_t end, Predicate before) {
  while (begin < end) {
    const int64_t middle = begin + ((end - begin) >> 1);
    if (before(middle)) {
      begin = middle + 1;
    } else {
      end = middle;
    }
  }
  return begin;
}

}  // namespace gradops
