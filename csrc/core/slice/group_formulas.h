// The one-way formulas of `segment_reduce`, for the CUDA segment engine. They keep what the
// reductions of core/pattern/reductions.h keep, so either engine can take the backward pass.
//
// `Label::weight` is the group's length. The second argument is `options.scale`: 1 for a maximum,
// -1 for a minimum, and 0 for a sum.
#pragma once

#include <limits>

#include "core/slice/one_way_formulas.h"

namespace gradops {

// Writes the sum or the mean, and the inverse of the length.
template <class M>
struct GroupSum : ReduceOnly<M, 2> {
  using V = typename M::Value;
  static constexpr Reference kReference = Reference::kNone;
  static GRADOPS_INLINE V term(V x, V, V) { return x; }
  static GRADOPS_INLINE void conclude(V, V sum, const V*, Label<M> group,
                                      const FormulaOptions& options, V* outputs) {
    const V divisor = M::max(group.weight, M::splat(1));
    outputs[0] = options.averages ? sum / divisor : sum;
    outputs[1] = 1 / divisor;
  }
};

// Writes the extreme, the extreme times the sign, and how many entries equal it. A running maximum
// skips a NaN, so the count carries the NaN instead.
template <class M>
struct GroupExtreme : ReduceOnly<M, 3> {
  using V = typename M::Value;
  static constexpr auto kLowestMax = -std::numeric_limits<typename M::Scalar>::infinity();
  static GRADOPS_INLINE V magnitude(V x, V sign) { return sign * x; }
  static GRADOPS_INLINE V rescale(V from, V to) { return from == to ? 1 : 0; }
  static GRADOPS_INLINE V term(V x, V sign, V maximum) {
    return x == x ? rescale(sign * x, maximum) : x;
  }
  static GRADOPS_INLINE void conclude(V maximum, V count, const V*, Label<M>,
                                      const FormulaOptions& options, V* outputs) {
    outputs[1] = count == count ? maximum : count;
    outputs[0] = count == 0 ? 0 : outputs[1] * static_cast<V>(options.scale);
    outputs[2] = count == 0 ? 1 : count;
  }
};

// The gradient of GroupSum or GroupExtreme. Its first input is the upstream gradient. For an
// extreme, the other two are GroupExtreme's last two outputs. For a sum, the third is GroupSum's
// last output, and the values themselves are not needed.
template <class M>
struct GroupShare : MapOnly<M, 3> {
  using V = typename M::Value;
  struct Factors {
    V share, least;
  };
  static GRADOPS_INLINE Factors prepare(const V* inputs, Label<M>, const FormulaOptions& options) {
    if (options.scale == 0) return {inputs[0] * inputs[2], GroupExtreme<M>::kLowestMax};
    return {inputs[0] / inputs[2], inputs[1]};
  }
  static GRADOPS_INLINE V map(V x, V sign, Factors f) { return sign * x < f.least ? 0 : f.share; }
};

}  // namespace gradops
