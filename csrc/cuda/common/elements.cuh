// Scalar arithmetic for the formulas, and packs of elements that move as one access.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>

#include "core/exponential.h"
#include "cuda/common/device.cuh"

namespace gradops::cuda {

template <class To, class From>
GRADOPS_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// CUDA's own exp builds its constants in registers, and so makes a row of doubles spill.
static __constant__ ExpConstants<double> exp_constants;

// Results rounded to 16 bits can't tell the hardware's approximations from the exact functions.
template <class Result>
struct Math {
  using Scalar = Acc<Result>;
  using Value = Scalar;
  using Bits = typename FloatLayout<Scalar>::Bits;
  static constexpr bool kApproximate = sizeof(Result) == 2;

  static GRADOPS_INLINE Value splat(Scalar x) { return x; }
  static GRADOPS_INLINE Bits bits(Value x) { return bit_cast<Bits>(x); }
  static GRADOPS_INLINE Value from_bits(Bits x) { return bit_cast<Value>(x); }
  static GRADOPS_INLINE Value max(Value a, Value b) { return std::fmax(a, b); }
  static GRADOPS_INLINE Value min(Value a, Value b) { return std::fmin(a, b); }
  static GRADOPS_INLINE Value max_or_nan(Value a, Value b) {
#if __CUDA_ARCH__ >= 800
    if constexpr (sizeof(Value) == 4) {
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
      return a;
    }
#endif
    return b > a || b != b ? b : a;
  }
  static GRADOPS_INLINE Value sqrt(Value x) { return std::sqrt(x); }
  static GRADOPS_INLINE Value inverse_root(Value x) {
#ifdef __CUDA_ARCH__
    if constexpr (kApproximate) return rsqrtf(x);
#endif
    return 1 / std::sqrt(x);
  }

  // For x = element - maximum. The approximation's error grows with |x|, but no faster than the
  // error that rounding x has already caused.
  static GRADOPS_INLINE Value exp_of_gap(Value x) {
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(Value) == 4) {
      return approximate_exp(x);
    } else {
      constexpr double kLow = ExpConstants<double>::kZeroBelow,
                       kHigh = ExpConstants<double>::kInfiniteAbove;
      return Exponential<Math>(x < kLow ? kLow : x > kHigh ? kHigh : x, exp_constants).value();
    }
#else
    return std::exp(x);
#endif
  }
  static GRADOPS_INLINE Value exp(Value x) {
    return std::is_same_v<Result, float> ? std::exp(x) : exp_of_gap(x);
  }
  static GRADOPS_INLINE Value log(Value x) {
#ifdef __CUDA_ARCH__
    // Near 1 the approximation's absolute error would be a large relative one.
    if constexpr (kApproximate)
      return x < 1.02F && x >= 1 ? (x - 1) * (1.5F - 0.5F * x) : __logf(x);
#endif
    return std::log(x);
  }
  // For a result in the accumulation type.
  static GRADOPS_INLINE Value exact_log(Value x) { return std::log(x); }
  static GRADOPS_INLINE Value inverse(Value x) {
#ifdef __CUDA_ARCH__
    if constexpr (kApproximate) return approximate_inverse_of_any(x);
#endif
    return 1 / x;
  }
  static GRADOPS_INLINE Value inverse_of_normal(Value x) {
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(Value) == 4) return approximate_inverse(x);
#endif
    return 1 / x;
  }
};

__device__ __forceinline__ float widen(BFloat16 x) {
  return bit_cast<float>(uint32_t{x.bits} << 16);
}
__device__ __forceinline__ float widen(float x) { return x; }
__device__ __forceinline__ double widen(double x) { return x; }
__device__ __forceinline__ void narrow(float x, float& to) { to = x; }
__device__ __forceinline__ void narrow(double x, double& to) { to = x; }

// Elements per 16-byte access of the wider type.
template <class In, class Out = In>
constexpr int kPackSize = 16 / (sizeof(In) > sizeof(Out) ? sizeof(In) : sizeof(Out));

// N consecutive elements, aligned to their size.
template <class T, int N, bool kPaired = sizeof(T) == 2 && (N > 1)>
struct alignas(sizeof(T) * N) Pack {
  T elements[N];

  __device__ __forceinline__ auto get(int i) const { return widen(elements[i]); }
  __device__ __forceinline__ void set(int i, T x) { elements[i] = x; }
  __device__ __forceinline__ void repack() {}
  template <class A>
  static __device__ __forceinline__ Pack from(const A (&values)[N]) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < N; ++i) narrow(values[i], pack.elements[i]);
    return pack;
  }
};

// 16-bit elements are held as words, or each would take a register of its own.
template <class T, int N>
struct alignas(2 * N) Pack<T, N, true> {
  uint32_t words[N / 2];

  __device__ __forceinline__ float get(int i) const {
    const uint32_t word = words[i / 2];
    if constexpr (std::is_same_v<T, BFloat16>) {
      return bit_cast<float>(i % 2 == 0 ? word << 16 : word & 0xffff0000U);
    } else {
      return widen(T{static_cast<uint16_t>(i % 2 == 0 ? word : word >> 16)});
    }
  }
  // Elements must be set in order.
  __device__ __forceinline__ void set(int i, T x) {
    words[i / 2] = i % 2 == 0 ? x.bits : words[i / 2] | uint32_t{x.bits} << 16;
  }
  // Keeps the compiler from holding on to the widened elements, which take twice the registers.
  __device__ __forceinline__ void repack() {
#pragma unroll
    for (uint32_t& word : words) forget(word);
  }
  static __device__ __forceinline__ Pack from(const float (&values)[N]) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < N / 2; ++i)
      pack.words[i] = narrow_pair(values[2 * i], values[2 * i + 1], T{});
    return pack;
  }
};

// The built-in type of each size, which the compiler is sure to move in one instruction.
template <int kBytes>
using Access = std::conditional_t<
    kBytes == 16, uint4,
    std::conditional_t<kBytes == 8, uint2, std::conditional_t<kBytes == 4, uint32_t, uint16_t>>>;

template <int N, class T>
__device__ __forceinline__ Pack<T, N> load_pack(const T* address) {
  return bit_cast<Pack<T, N>>(*reinterpret_cast<const Access<sizeof(T) * N>*>(address));
}

template <int N, class T>
__device__ __forceinline__ void store_pack(T* address, Pack<T, N> pack) {
  using Raw = Access<sizeof(T) * N>;
  *reinterpret_cast<Raw*>(address) = bit_cast<Raw>(pack);
}

template <int N, class T>
__device__ __forceinline__ void store_global_pack(T* address, Pack<T, N> pack) {
  using Raw = Access<sizeof(T) * N>;
  store_whole(reinterpret_cast<Raw*>(address), bit_cast<Raw>(pack));
}

// How many elements `address` lies past the last boundary of N-element packs.
template <int N, class T>
GRADOPS_INLINE int phase_of(const T* address) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(address) / sizeof(T) % N);
}

}  // namespace gradops::cuda
