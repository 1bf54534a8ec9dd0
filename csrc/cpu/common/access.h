// Loads and stores of whole and partial vectors, converting from and to the stored type.
#pragma once

#include <type_traits>

#include "cpu/common/vector.h"

namespace gradops::cpu::GRADOPS_ISA {

// Passed as a count, this selects the code for a whole vector.
struct Whole {};

template <class T>
using Raw = std::conditional_t<sizeof(T) == 2, uint16_t, T>;

template <int N>
GRADOPS_INLINE Vector<uint32_t, N> extend(Vector<uint16_t, N> x) {
#ifdef __AVX512F__
  if constexpr (N == 16)
    return bit_cast<Vector<uint32_t, N>>(_mm512_cvtepu16_epi32(bit_cast<__m256i>(x)));
#endif
#ifdef __AVX2__
  if constexpr (N == 8)
    return bit_cast<Vector<uint32_t, N>>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(x)));
#endif
  return __builtin_convertvector(x, Vector<uint32_t, N>);
}

template <class T, int N>
GRADOPS_INLINE Vector<Acc<T>, N> widen(Vector<Raw<T>, N> x) {
  using M = Math<Acc<T>, N>;
  if constexpr (sizeof(T) > 2) {
    return x;
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return M::from_bits(extend<N>(x) << 16);
  } else {
#ifdef __AVX512F__
    if constexpr (N == 16) return _mm512_cvtph_ps(bit_cast<__m256i>(x));
#endif
#ifdef __F16C__
    if constexpr (N == 8) return _mm256_cvtph_ps(bit_cast<__m128i>(x));
#endif
    const auto bits = extend<N>(x), size = bits & 0x7fffU;
    // A subnormal is its mantissa times 2⁻²⁴, which is the last place of 0.5.
    const auto subnormal = M::bits(M::from_bits(size | 0x3f000000U) - 0.5F);
    const auto rebiased = size >= 0x7c00U ? (size << 13) + 0x70000000U : (size << 13) + 0x38000000U;
    return M::from_bits((size < 0x400U ? subnormal : rebiased) | (bits ^ size) << 16);
  }
}

// Rounds to nearest, ties to even.
template <class T, int N>
GRADOPS_INLINE Vector<Raw<T>, N> narrow(Vector<Acc<T>, N> x) {
  using M = Math<Acc<T>, N>;
  using Result = Vector<Raw<T>, N>;
  if constexpr (sizeof(T) > 2) {
    return x;
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    const auto bits = M::bits(x), rounded = (bits + 0x7fffU + (bits >> 16 & 1)) >> 16;
    // NOLINTNEXTLINE(misc-redundant-expression): false for NaN
    return __builtin_convertvector(x == x ? rounded : 0x7fc0U, Result);
  } else {
#ifdef __AVX512F__
    if constexpr (N == 16) return bit_cast<Result>(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#endif
#ifdef __F16C__
    if constexpr (N == 8) return bit_cast<Result>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#endif
    const auto bits = M::bits(x), size = bits & 0x7fffffffU;
    const auto subnormal = M::bits(M::from_bits(size) + 0.5F) & 0x7ffU;
    const auto normal = (size - 0x38000000U + 0xfffU + (size >> 13 & 1)) >> 13;
    auto half = size < 0x38800000U ? subnormal : normal;
    half = size >= 0x47800000U ? 0x7c00U : half;
    half = size > 0x7f800000U ? 0x7e00U : half;
    return __builtin_convertvector(half | (bits ^ size) >> 16, Result);
  }
}

template <int N, class T>
GRADOPS_INLINE Vector<Acc<T>, N> load(const T* address, Whole = {}) {
  Vector<Raw<T>, N> raw;
  std::memcpy(&raw, address, sizeof(raw));
  return widen<T, N>(raw);
}

template <int N, class T>
GRADOPS_INLINE void store(T* address, Vector<Acc<T>, N> x, Whole = {}) {
  const Vector<Raw<T>, N> raw = narrow<T, N>(x);
  std::memcpy(address, &raw, sizeof(raw));
}

// Touches only `count` elements; the other lanes are 0.
template <int N, class T>
GRADOPS_INLINE Vector<Acc<T>, N> load(const T* address, int count) {
  using Stored = Vector<Raw<T>, N>;
  [[maybe_unused]] const auto convert = [](auto raw) { return widen<T, N>(bit_cast<Stored>(raw)); };
#if defined(__AVX512F__)
  const unsigned words = _bzhi_u32(~0U, count * (sizeof(T) / 2));
  if constexpr (sizeof(Stored) == 64) return convert(_mm512_maskz_loadu_epi16(words, address));
  if constexpr (sizeof(Stored) == 32) return convert(_mm256_maskz_loadu_epi16(words, address));
  if constexpr (sizeof(Stored) == 16) return convert(_mm_maskz_loadu_epi16(words, address));
#elif defined(__AVX2__)
  if constexpr (sizeof(Stored) == 32) {
    const auto mask = bit_cast<__m256i>(Math<T, N>::first_lanes(count));
    return convert(_mm256_maskload_ps(reinterpret_cast<const float*>(address), mask));
  }
#endif
  Stored raw{};
  for (int i = 0; i < count; ++i) raw[i] = bit_cast<Raw<T>>(address[i]);
  return widen<T, N>(raw);
}

template <int N, class T>
GRADOPS_INLINE void store(T* address, Vector<Acc<T>, N> x, int count) {
  const Vector<Raw<T>, N> raw = narrow<T, N>(x);
#if defined(__AVX512F__)
  const unsigned words = _bzhi_u32(~0U, count * (sizeof(T) / 2));
  if constexpr (sizeof(raw) == 64)
    return _mm512_mask_storeu_epi16(address, words, bit_cast<__m512i>(raw));
  if constexpr (sizeof(raw) == 32)
    return _mm256_mask_storeu_epi16(address, words, bit_cast<__m256i>(raw));
  if constexpr (sizeof(raw) == 16)
    return _mm_mask_storeu_epi16(address, words, bit_cast<__m128i>(raw));
#elif defined(__AVX2__)
  if constexpr (sizeof(raw) == 32) {
    const auto mask = bit_cast<__m256i>(Math<T, N>::first_lanes(count));
    return _mm256_maskstore_ps(reinterpret_cast<float*>(address), mask, bit_cast<__m256>(raw));
  }
#endif
  for (int i = 0; i < count; ++i) address[i] = bit_cast<T>(static_cast<Raw<T>>(raw[i]));
}

// How far ahead to prefetch: one page, because the hardware's prefetcher stops at a page's end.
template <class T>
constexpr int64_t kAhead = 4096 / sizeof(T);

// Both fetch into L2. Fetching the result's lines while the inputs are read overlaps the two
// streams, as an elementwise loop does.
GRADOPS_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }
GRADOPS_INLINE void prefetch_for_writing(const void* address) { __builtin_prefetch(address, 1, 2); }

// Calls `visit(offset, count)` for each vector of a run of `length` elements.
template <int N, class Visitor>
GRADOPS_INLINE void for_each_vector(int64_t length, Visitor visit) {
  int64_t at = 0;
  for (; at + N <= length; at += N) visit(at, Whole{});
  if (at < length) visit(at, static_cast<int>(length - at));
}

}  // namespace gradops::cpu::GRADOPS_ISA
