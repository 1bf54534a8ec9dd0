// The state of a formula's reduction over part of a slice.
#pragma once

#include "core/slice/formulas.h"

namespace gradops {

template <class F, int kSides = F::kSideSums>
struct Partial;

template <class F>
struct Partial<F, 0> {
  using M = typename F::Math;
  using V = typename F::Value;
  static constexpr bool kTracksMax = F::kReference == Reference::kRunningMax;
  static constexpr bool kSecondMaximum = false;

  V reference;
  V sum;

  // `given` is the reference of a formula that has no running maximum.
  static GRADOPS_INLINE Partial empty(V given = M::splat(0)) {
    return {kTracksMax ? M::splat(F::kLowestMax) : given, M::splat(0)};
  }

  // Raises the maximum to cover an element. Only before the first `add`: the sum is not rescaled.
  GRADOPS_INLINE void preview(V a, V b, NoFactors = {}) {
    if constexpr (kTracksMax) reference = M::max(reference, F::magnitude(a, b));
  }

  // After the last `preview` of a partial that began empty.
  GRADOPS_INLINE void end_preview(NoFactors) {}

  // Sums an element that the reference already covers.
  GRADOPS_INLINE void add(V a, V b, NoFactors = {}) { sum += F::term(a, b, reference); }

  GRADOPS_INLINE void raise_max(V maximum) {
    maximum = M::max(reference, maximum);
    sum *= F::rescale(reference, maximum);
    reference = maximum;
  }

  GRADOPS_INLINE void raise_to(const Partial& other) { raise_max(other.reference); }

  GRADOPS_INLINE void merge(Partial other) {
    if constexpr (kTracksMax) {
      raise_max(other.reference);
      other.sum *= F::rescale(other.reference, reference);
    }
    sum += other.sum;
  }

  GRADOPS_INLINE auto finish(const FormulaOptions& options) const {
    return F::finish(reference, sum, options);
  }

  GRADOPS_INLINE const V* side_sums() const { return nullptr; }
};

// The partial of a formula with side sums, which always has a running maximum.
template <class F, int kSides>
struct Partial {
  using M = typename F::Math;
  using V = typename F::Value;
  using Factors = typename F::Factors;
  static constexpr bool kTracksMax = true, kSecondMaximum = F::kSecondMaximum;

  V reference;
  V sum;
  V sides[kSides];

  static GRADOPS_INLINE Partial empty() {
    return {M::splat(F::kLowestMax), M::splat(0), {M::splat(kSecondMaximum ? F::kLowestMax : 0)}};
  }

  template <class Second>
  GRADOPS_INLINE void preview(V a, Second b, const Factors& factors = {}) {
    reference = M::max(reference, F::magnitude(a, b, factors));
    if constexpr (kSecondMaximum) sides[0] = M::max(sides[0], F::second_magnitude(b, factors));
  }

  GRADOPS_INLINE void end_preview(const Factors& factors) {
    reference = F::maximum_at(reference, factors);
  }

  template <class Second>
  GRADOPS_INLINE void add(V a, Second b, const Factors& factors = {}) {
    sum += F::add(sides, a, b, reference, factors);
  }

  GRADOPS_INLINE void raise_max(V maximum) {
    maximum = M::max(reference, maximum);
    const V factor = F::rescale(reference, maximum);
    F::raise_sides(sides, sum, maximum - reference, factor);
    sum *= factor;
    reference = maximum;
  }

  GRADOPS_INLINE void raise_second_max(V maximum) {
    if constexpr (kSecondMaximum) F::raise_second(sides, sum, M::max(sides[0], maximum));
  }

  GRADOPS_INLINE void raise_to(const Partial& other) {
    raise_max(other.reference);
    raise_second_max(other.sides[0]);
  }

  GRADOPS_INLINE void merge(Partial other) {
    raise_to(other);
    other.raise_to(*this);
    sum += other.sum;
    for (int i = kSecondMaximum; i < kSides; ++i) sides[i] += other.sides[i];
  }

  GRADOPS_INLINE const V* side_sums() const { return sides; }
};

}  // namespace gradops
