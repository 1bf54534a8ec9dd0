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

#include "core/exponential.h"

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
  // GCC 10 has no __builtin_bit_cast.
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

template <class A, int N = kVectorBytes / sizeof(A)>
struct Math {
  static constexpr int kLanes = N;
  static constexpr bool kApproximate = false;
  using Scalar = A;
  using Value = Vector<A, N>;
  using Layout = FloatLayout<A>;
  using Word = typename Layout::Bits;
  using Bits = Vector<Word, N>;
  using Mask = Vector<std::make_signed_t<Word>, N>;

  // Unlike adding 0, subtracting it keeps a negative zero, so the compiler may drop it.
  static GRADOPS_INLINE Value splat(A x) { return x - Value{}; }
  static GRADOPS_INLINE Bits bits(Value x) { return bit_cast<Bits>(x); }
  static GRADOPS_INLINE Value from_bits(Bits x) { return bit_cast<Value>(x); }
  // Both give `a` where `b` is NaN.
  static GRADOPS_INLINE Value max(Value a, Value b) { return b > a ? b : a; }
  static GRADOPS_INLINE Value min(Value a, Value b) { return b < a ? b : a; }
  // NOLINTNEXTLINE(misc-redundant-expression): true for NaN
  static GRADOPS_INLINE Value max_or_nan(Value a, Value b) { return (b > a) | (b != b) ? b : a; }
  static GRADOPS_INLINE Value inverse(Value x) { return 1 / x; }
  static GRADOPS_INLINE Value inverse_of_normal(Value x) { return 1 / x; }

  static GRADOPS_INLINE Value sqrt(Value x) {
    for (int i = 0; i < N; ++i) x[i] = std::sqrt(x[i]);
    return x;
  }
  static GRADOPS_INLINE Value inverse_root(Value x) { return 1 / sqrt(x); }

  static GRADOPS_INLINE Value exp(Value x) {
    if (is_moderate(x)) return Exponential<Math>(x, kExp).normal_value();
    return exp_below_infinity(min(x, splat(ExpConstants<A>::kInfiniteAbove)));
  }

  static GRADOPS_INLINE Value exp_of_gap(Value x) {
    return is_moderate(x) ? Exponential<Math>(x, kExp).normal_value() : exp_below_infinity(x);
  }

  // For 0, NaN and normal positive numbers: x = 2ᵏ m, and log(m) = 2 atanh((m - 1) / (m + 1)).
  static GRADOPS_INLINE Value log(Value x) {
    const Bits root_half = bits(splat(A(0.70710678118654752440)));
    const Bits biased = (bits(x) - root_half + Layout::kOne) & Layout::kExponentMask;
    const Value m = from_bits(bits(x) - biased + Layout::kOne);
    const Value k =
        from_bits(bits(splat(ExpConstants<A>::kRounder)) + (biased >> Layout::kMantissaBits)) -
        (ExpConstants<A>::kRounder + A(Layout::kOne >> Layout::kMantissaBits));
    const Value f = m - 1, s = f / (m + 1), square = s * s;
    Value series = splat(0);
#pragma GCC unroll 16
    for (int n = kDouble ? 23 : 9; n > 1; n -= 2) series = (series + A(2) / A(n)) * square;
    const Value result = k * kExp.ln2_high + (f - s * (f - series) + k * kExp.ln2_low);
    return x > 0 ? result : x == 0 ? splat(-std::numeric_limits<A>::infinity()) : x;
  }

  static GRADOPS_INLINE Value exact_log(Value x) { return log(x); }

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

  // Lane i of the result is the sum of the lanes of x[i], added in the same order for every i.
  // With fewer vectors than lanes, each run of kCount lanes is summed apart.
  template <int kCount = N>
  static GRADOPS_INLINE Value totals(const Value* x) {
    if constexpr (kCount == 1) {
      return *x;
    } else {
      constexpr size_t kHalf = kCount / 2;
      const Value a = totals<kHalf>(x), b = totals<kHalf>(x + kHalf);
      const auto stays = [](size_t lane) { return lane & kHalf ? N + lane : lane; };
      const auto moves = [](size_t lane) { return (lane & kHalf ? N + lane : lane) ^ kHalf; };
      constexpr auto kEach = std::make_index_sequence<N>{};
      return mix(a, b, stays, kEach) + mix(a, b, moves, kEach);
    }
  }

 private:
  static constexpr bool kDouble = sizeof(A) == 8;
  static constexpr ExpConstants<A> kExp{};

  // Whether every lane's exp is a normal number. Only AVX2 gains by asking: it halves the work.
  static GRADOPS_INLINE bool is_moderate([[maybe_unused]] Value x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    if constexpr (sizeof(Value) == 32) {
      const Mask inside = from_bits(bits(x) & ~Word{0} >> 1) < (kDouble ? 707 : 86);
      return __builtin_expect(_mm256_movemask_epi8(bit_cast<__m256i>(inside)) == -1, 1);
    }
#endif
    return false;
  }

  static GRADOPS_INLINE Value exp_below_infinity(Value x) {
    // Vanishing results are zeroed afterwards: computing them would take slow microcode assists.
    const Mask vanishes = x < ExpConstants<A>::kZeroBelow;
    return vanishes ? splat(0) : scaled(Exponential<Math>(vanishes ? splat(0) : x, kExp));
  }

  static GRADOPS_INLINE Value scaled(const Exponential<Math>& e) {
#ifdef __AVX512F__
    if constexpr (sizeof(Value) == 64 && kDouble) return _mm512_scalef_pd(e.series, e.k);
    if constexpr (sizeof(Value) == 64 && !kDouble) return _mm512_scalef_ps(e.series, e.k);
    if constexpr (sizeof(Value) == 32 && !kDouble) return _mm256_scalef_ps(e.series, e.k);
#endif
    return e.value();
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

  // As `permute`, with the lanes of b numbered after those of a.
  template <class Source, size_t... kLane>
  static GRADOPS_INLINE Value mix(Value a, Value b, Source source, std::index_sequence<kLane...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, source(kLane)...);
#else
    return __builtin_shuffle(a, b, Mask{source(kLane)...});
#endif
  }
};

}  // namespace gradops::cpu::GRADOPS_ISA
