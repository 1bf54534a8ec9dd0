// What a language model's losses need to know of a row of logits, and the gradient of any weighted
// sum of that. The logits are scaled, and perhaps capped, as they are read.
#pragma once

#include "core/slice/one_way_formulas.h"

namespace gradops {

// Bounds a gap (logit - maximum) far below where exp(gap) is 0, so gap * exp(gap) is never NaN.
template <class M, class V>
GRADOPS_INLINE V finite_gap(V gap) {
  return M::max(M::splat(-1024), gap);
}

// Accurate relative to its result. The hardware's tanh has only 11 bits.
template <class M, class V>
GRADOPS_INLINE V hyperbolic_tangent(V x) {
  using A = typename M::Scalar;
  const V square = x * x;
  if constexpr (M::kApproximate) {
    // 19 bits are plenty beside a 16-bit logit, and with more a GPU can't keep up with its memory.
    const V far = M::inverse_of_normal(M::exp_of_gap(x * -2) + 1) * 2 - 1;
    return square >= A(1.0 / 256) ? far : (1 - square * A(1.0 / 3)) * x;
  }
  // Below this, the series' next term is less than a rounding error.
  constexpr A kSmall = sizeof(A) == 8 ? 1.0 / 32 : 1.0 / 4;
  constexpr A kSaturated = 40;
  const V series = ((A(62.0 / 2835) * square - A(17.0 / 315)) * square + A(2.0 / 15)) * square;
  const V decay = M::exp_of_gap(M::min(M::splat(kSaturated), x * -2));
  return square >= kSmall * kSmall ? M::inverse_of_normal(decay + 1) * 2 - 1
                                   : (series - A(1.0 / 3)) * square * x + x;
}

// Writes the maximum, the excess of the sum of exponentials over 1, and the label's weight. Then
// come three scores, which are 0 for an ignored row: the label's log-probability times that weight,
// the log-sum-exp, and the entropy or, with kSmooths, the weighted sum of all log-probabilities.
template <class M, bool kCaps, bool kSmooths>
struct TokenScoresOf : ReduceOnly<M, 6> {
  using V = typename M::Value;
  using Scalar = typename M::Scalar;
  static constexpr bool kLabelled = true, kWeighsClasses = kSmooths;
  // The gaps to the maximum are weighted by the terms, or with kSmooths by the classes' weights.
  enum Side : uint8_t { kLabelLogit, kGaps, kWeights };
  static constexpr int kSideSums = kSmooths ? 3 : 2;

  struct Factors {
    V scale, cap;
  };
  static GRADOPS_INLINE Factors prepare(const V*, const FormulaOptions& options) {
    return {M::splat(static_cast<Scalar>(options.scale)),
            M::splat(static_cast<Scalar>(options.cap))};
  }
  static GRADOPS_INLINE V magnitude(V x, Class<M>, const Factors& f) {
    return rounded_product(x, f.scale);
  }
  static GRADOPS_INLINE V maximum_at(V scaled, const Factors& f) {
    if constexpr (kCaps) return rounded_product(hyperbolic_tangent<M>(scaled), f.cap);
    return scaled;
  }

  static GRADOPS_INLINE V rescale(V from, V to) { return M::exp_of_gap(from - to); }
  // As in CrossEntropyOf, the label's own term is kept apart.
  static GRADOPS_INLINE V add(V* sides, V x, Class<M> of, V maximum, const Factors& f) {
    const V logit = maximum_at(magnitude(x, of, f), f), gap = logit - maximum;
    const V exponential = M::exp_of_gap(gap), term = of.is_label ? M::splat(0) : exponential;
    sides[kLabelLogit] = of.is_label ? logit : sides[kLabelLogit];
    if constexpr (kSmooths) {
      sides[kGaps] += of.weight * gap;
      sides[kWeights] += of.weight;
    } else {
      sides[kGaps] += term * (kCaps ? gap : finite_gap<M>(gap));
    }
    return term;
  }
  static GRADOPS_INLINE void raise_sides(V* sides, V sum, V rise, V factor) {
    if constexpr (kSmooths) {
      sides[kGaps] -= sides[kWeights] == M::splat(0) ? M::splat(0) : sides[kWeights] * rise;
    } else {
      sides[kGaps] = (sides[kGaps] + sum * finite_gap<M>(-rise)) * factor;
    }
  }

  static GRADOPS_INLINE void conclude(V maximum, V others, const V* sides, Label<M> label,
                                      const FormulaOptions&, V* outputs) {
    const auto counted = [&](V score) { return label.counts ? score : M::splat(0); };
    const V gap = sides[kLabelLogit] - maximum, own = M::exp_of_gap(gap);
    const V excess = others + (own - 1), log_sum = log_one_plus<M>(excess);
    outputs[0] = maximum;
    outputs[1] = excess;
    outputs[2] = label.weight;
    outputs[3] = counted(label.weight * (gap - log_sum));
    outputs[4] = counted(maximum + log_sum);
    if constexpr (kSmooths) {
      outputs[5] = counted(sides[kGaps] - sides[kWeights] * log_sum);
    } else {
      outputs[5] = counted(log_sum - (sides[kGaps] + own * finite_gap<M>(gap)) / (excess + 1));
    }
  }
};

template <class M>
struct TokenScores : TokenScoresOf<M, false, false> {};
template <class M>
struct CappedScores : TokenScoresOf<M, true, false> {};
template <class M>
struct SmoothedScores : TokenScoresOf<M, false, true> {};
template <class M>
struct CappedSmoothedScores : TokenScoresOf<M, true, true> {};

// Reads the maximum, the excess, the entropy, and the upstream gradients of the three scores. Each
// gradient is multiplied by its share in the options. The third score's share is `entropy_share`
// or, with smoothing, `class_share`.
template <class M, bool kCaps>
struct TokenScoresGradOf : MapOnly<M, 6> {
  using V = typename M::Value;
  using Scalar = typename M::Scalar;
  static constexpr bool kLabelled = true, kWeighsClasses = true;
  struct Factors {
    V scale, cap, maximum, excess;
    V per_term, per_gap;  // of the log-sum-exp and the third score
    V of_label, per_class;
  };

  static GRADOPS_INLINE Factors prepare(const V* inputs, Label<M> label,
                                        const FormulaOptions& options) {
    const auto counted = [&](V factor) { return label.counts ? factor : M::splat(0); };
    const auto upstream = [&](int at, double share) {
      return inputs[at] * static_cast<Scalar>(share * options.scale * (kCaps ? options.cap : 1));
    };
    const V excess = inputs[1], inverse_sum = 1 / (excess + 1);
    const V of_entropy = upstream(5, options.entropy_share);
    const V per_class = upstream(5, options.class_share);
    const V per_term = upstream(4, options.log_sum_share) - per_class * label.weight_sum -
                       of_entropy * (inputs[2] - log_one_plus<M>(excess));
    return {M::splat(static_cast<Scalar>(options.scale)),
            M::splat(static_cast<Scalar>(options.cap)),
            inputs[0],
            counted(excess),
            counted(per_term * inverse_sum),
            counted(-of_entropy * inverse_sum),
            counted(upstream(3, options.label_share) * label.weight * inverse_sum),
            counted(per_class)};
  }

  // The bounds drop a NaN, so that an ignored row gets zeros. A row that counts still gets the NaN,
  // through its factors.
  static GRADOPS_INLINE V map(V x, Class<M> of, const Factors& f) {
    V logit = rounded_product(x, f.scale), slope = M::splat(1);
    if constexpr (kCaps) {
      const V bounded = hyperbolic_tangent<M>(logit);
      logit = rounded_product(bounded, f.cap);
      slope = M::max(M::splat(0), 1 - bounded * bounded);
    }
    const V gap = finite_gap<M>(M::min(M::splat(0), logit - f.maximum)), term = M::exp_of_gap(gap);
    const V towards_label = of.is_label ? f.excess - (term - 1) : -term;
    return (term * (f.per_term + f.per_gap * gap) + f.of_label * towards_label +
            f.per_class * of.weight) *
           slope;
  }
};

template <class M>
struct TokenScoresGrad : TokenScoresGradOf<M, false> {};
template <class M>
struct CappedScoresGrad : TokenScoresGradOf<M, true> {};

}  // namespace gradops
