// exp to within 1 ulp, with no branch, for a scalar or a vector `M::Value`.
#pragma once

#include "core/common.h"

namespace gradops {

// An object, so that a GPU can keep it in constant memory instead of in registers.
template <class A>
struct ExpConstants {
  static constexpr bool kDouble = sizeof(A) == 8;
  static constexpr int kDegree = kDouble ? 13 : 7;
  static constexpr A kZeroBelow = kDouble ? -746 : -104, kInfiniteAbove = kDouble ? 710 : 89;
  // Adding kRounder to a small number leaves its nearest integer in the sum's lowest bits.
  static constexpr A kRounder = kDouble ? 0x1.8p52 : 0x1.8p23;

  A per_ln2 = A(1.44269504088896340736);
  // The high part is short enough that its products with an exponent are exact.
  A ln2_high = kDouble ? 0x1.62e42feep-1 : 0x1.62e4p-1;
  A ln2_low = A(0x1.a39ef35793c76p-33 + (0x1.62e42feep-1 - ln2_high));
  A inverse_factorial[kDegree + 1] = {1};

  constexpr ExpConstants() {
    double factorial = 1;
    for (int n = 1; n <= kDegree; ++n) inverse_factorial[n] = A(1 / (factorial *= n));
  }
};

// x = k ln 2 + r, so exp(x) = 2ᵏ exp(r). x must be NaN, or lie from kZeroBelow to kInfiniteAbove.
template <class M>
struct Exponential {
  using V = typename M::Value;
  using Bits = typename M::Bits;
  using Constants = ExpConstants<typename M::Scalar>;
  using Layout = FloatLayout<typename M::Scalar>;

  V k, series;
  Bits low_k;  // k in its lowest bits

  GRADOPS_INLINE Exponential(V x, const Constants& constants) {
    const V rounded = x * constants.per_ln2 + Constants::kRounder;
    low_k = M::bits(rounded);
    k = rounded - Constants::kRounder;
    const V r = x - k * constants.ln2_high - k * constants.ln2_low;
    series = M::splat(constants.inverse_factorial[Constants::kDegree]);
    for (int n = Constants::kDegree - 1; n >= 0; --n)
      series = series * r + constants.inverse_factorial[n];
  }

  // In two steps, because 2ᵏ alone may not be a normal number.
  GRADOPS_INLINE V value() const {
    const Bits half = low_k >> 1;
    return series * power_of_two(half) * power_of_two(low_k - half);
  }

  // A cheaper `value()`, which is right only if the result is a normal number.
  GRADOPS_INLINE V normal_value() const {
    return M::from_bits(M::bits(series) + (low_k << Layout::kMantissaBits));
  }

 private:
  static GRADOPS_INLINE V power_of_two(Bits n) {
    return M::from_bits((n << Layout::kMantissaBits) + Layout::kOne);
  }
};

}  // namespace gradops
