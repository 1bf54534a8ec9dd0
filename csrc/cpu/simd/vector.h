// SIMD arithmetic for the formulas, on the compiler's portable vector types. Everything here is in
// the instruction set's namespace, so the linker can't mix the builds up.
#pragma once

#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "core/common.h"

namespace gradops::cpu::GRADOPS_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int N>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * N)));  // NOLINT(modernize-use-using)
};
template <class T, int N>
using Vector = typename VectorOf<T, N>::Type;

template <class To, class From>
GRADOPS_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  return __builtin_bit_cast(To, from);
}

template <class A, int N = kVectorBytes / sizeof(A)>
struct Math {
  static constexpr int kLanes = N;
  using Scalar = A;
  using Value = Vector<A, N>;
  using Layout = FloatLayout<A>;
  using Word = typename Layout::Bits;
  using Bits = Vector<Word, N>;
  using Mask = Vector<std::make_signed_t<Word>, N>;

  // Subtracting 0 keeps a negative zero, so the compiler may drop it.
  static GRADOPS_INLINE Value splat(A x) { return x - Value{}; }
  static GRADOPS_INLINE Bits bits(Value x) { return bit_cast<Bits>(x); }
  static GRADOPS_INLINE Value from_bits(Bits x) { return bit_cast<Value>(x); }
  // Both give `a` where `b` is NaN.
  static GRADOPS_INLINE Value max(Value a, Value b) { return b > a ? b : a; }
  static GRADOPS_INLINE Value min(Value a, Value b) { return b < a ? b : a; }
  static GRADOPS_INLINE Value inverse(Value x) { return 1 / x; }
  static GRADOPS_INLINE Value inverse_of_normal(Value x) { return 1 / x; }

  static GRADOPS_INLINE Value sqrt(Value x) {
    for (int i = 0; i < N; ++i) x[i] = std::sqrt(x[i]);
    return x;
  }

  static GRADOPS_INLINE Value exp(Value x) {
    constexpr A kInfiniteAbove = kDouble ? 710 : 89;
    return exp_of_gap(min(x, splat(kInfiniteAbove)));
  }

  // x = k ln 2 + r, so exp(x) = 2ᵏ exp(r), with exp(r) from its series. Within 1 ulp.
  static GRADOPS_INLINE Value exp_of_gap(Value x) {
    constexpr A kZeroBelow = kDouble ? -746 : -104;
    // Vanishing results are zeroed afterwards: computing them would take slow microcode assists.
    const Mask vanishes = x < kZeroBelow;
    x = vanishes ? splat(0) : x;
    const Value k = round(x * A(1.44269504088896340736));
    const Value r = x - k * kLn2High - k * kLn2Low;
    constexpr int kDegree = kDouble ? 13 : 7;
    Value series = splat(inverse_factorial(kDegree));
#pragma GCC unroll 16
    for (int n = kDegree - 1; n >= 0; --n) series = series * r + inverse_factorial(n);
    return vanishes ? splat(0) : times_power_of_two(series, k);
  }

  // For 0, NaN and normal positive numbers: x = 2ᵏ m, and log(m) = 2 atanh((m - 1) / (m + 1)).
  static GRADOPS_INLINE Value log(Value x) {
    const Bits root_half = bits(splat(A(0.70710678118654752440)));
    const Bits biased = (bits(x) - root_half + Layout::kOne) & Layout::kExponentMask;
    const Value m = from_bits(bits(x) - biased + Layout::kOne);
    const Value k = from_bits(bits(splat(kRounder)) + (biased >> Layout::kMantissaBits)) -
                    (kRounder + A(Layout::kOne >> Layout::kMantissaBits));
    const Value f = m - 1, s = f / (m + 1), square = s * s;
    Value series = splat(0);
#pragma GCC unroll 16
    for (int n = kDouble ? 23 : 9; n > 1; n -= 2) series = (series + A(2) / A(n)) * square;
    const Value result = k * kLn2High + (f - s * (f - series) + k * kLn2Low);
    return x > 0 ? result : x == 0 ? splat(-std::numeric_limits<A>::infinity()) : x;
  }

  // True in the lanes below `count`.
  static GRADOPS_INLINE Mask first_lanes(int count) { return lanes() < count; }
  static GRADOPS_INLINE Mask lanes() { return lane_numbers(std::make_index_sequence<N>{}); }

  // Lane i of the result is lane `sources[i]` of x.
  static GRADOPS_INLINE Value look_up(Value x, Mask sources) {
#ifdef __clang__
    Value result;
    for (int i = 0; i < N; ++i) result[i] = x[sources[i] & (N - 1)];
    return result;
#else
    return __builtin_shuffle(x, sources);
#endif
  }

  // Lane i of the result is lane `source(i)` of x.
  template <class Source>
  static GRADOPS_INLINE Value permute(Value x, Source source) {
    return permute(x, source, std::make_index_sequence<N>{});
  }

  // Combines all lanes whose numbers are equal modulo kKept, and leaves the result in each.
  template <int kKept = 1, int kDistance = N / 2, class Op>
  static GRADOPS_INLINE Value fold(Value x, Op op) {
    if constexpr (kDistance < kKept) {
      return x;
    } else {
      const Value other = permute(x, [](size_t lane) { return lane ^ kDistance; });
      return fold<kKept, kDistance / 2>(op(x, other), op);
    }
  }

 private:
  static constexpr bool kDouble = sizeof(A) == 8;
  // Adding it leaves a small number's nearest integer in the lowest bits.
  static constexpr A kRounder = A(Word{3} << (Layout::kMantissaBits - 1));
  // The high part is short enough that its products with k are exact.
  static constexpr A kLn2High = kDouble ? 0x1.62e42feep-1 : 0x1.62e4p-1;
  static constexpr A kLn2Low = A(0x1.a39ef35793c76p-33 + (0x1.62e42feep-1 - kLn2High));

  static constexpr A inverse_factorial(int n) {
    double factorial = 1;
    for (int i = 2; i <= n; ++i) factorial *= i;
    return A(1 / factorial);
  }

  static GRADOPS_INLINE Value round(Value x) { return (x + kRounder) - kRounder; }

  static GRADOPS_INLINE Value times_power_of_two(Value x, Value k) {
#ifdef __AVX512F__
    if constexpr (sizeof(Value) == 64 && kDouble) return _mm512_scalef_pd(x, k);
    if constexpr (sizeof(Value) == 64 && !kDouble) return _mm512_scalef_ps(x, k);
    if constexpr (sizeof(Value) == 32 && !kDouble) return _mm256_scalef_ps(x, k);
#endif
    // In two steps, because 2ᵏ alone may not be a normal number.
    const Bits whole = bits(k + kRounder), half = whole >> 1;
    const auto power = [](Bits n) {
      return from_bits((n << Layout::kMantissaBits) + Layout::kOne);
    };
    return x * power(half) * power(whole - half);
  }

  template <size_t... kLane>
  static GRADOPS_INLINE Mask lane_numbers(std::index_sequence<kLane...>) {
    return Mask{kLane...};
  }

  template <class Source, size_t... kLane>
  static GRADOPS_INLINE Value permute(Value x, Source source, std::index_sequence<kLane...>) {
#ifdef __clang__
    return __builtin_shufflevector(x, x, source(kLane)...);
#else
    return __builtin_shuffle(x, Mask{source(kLane)...});
#endif
  }
};

}  // namespace gradops::cpu::GRADOPS_ISA
