// Formulas that only reduce or only map. A loss is one of each, with two numbers for each slice
// saved between them: the maximum and a sum. The log-sum-exp alone would round the sum away in a
// slice with a large maximum.
#pragma once

#include "core/slice/formulas.h"

namespace gradops {

template <class M>
using MaskOf = decltype(M::splat(0) < M::splat(0));

// The second argument of a labelled formula's `term` and `map`: which element this is.
template <class M>
struct Class {
  MaskOf<M> is_label;
  typename M::Value weight;  // 1 unless kWeighsClasses
};

// What a labelled formula knows of its slice.
template <class M>
struct Label {
  MaskOf<M> counts;                      // false if the slice is ignored
  typename M::Value weight, weight_sum;  // of the label's class, and of all classes
};

// Instead of `finish` and `map`, a formula that only reduces defines
//
//   void conclude(reference, sum, sides, label, options, outputs)   its written per-slice operands
//
// With kSideSums it keeps that many more sums. Instead of `term`, it then defines
//
//   V add(sides, a, b, reference, factors)       adds to the side sums, and returns the term
//   void raise_sides(sides, sum, rise, factor)   before `sum` is multiplied by `factor`, because
//                                                the maximum has grown by `rise`
//
// With kSecondMaximum, the first side is no sum but a running maximum of the second input:
//
//   V second_magnitude(b, factors), void raise_second(sides, sum, to)
//
// A formula with side sums may also replace the three functions below.
template <class M, int Written, int Read = 0, int Inputs = 1>
struct ReduceOnly : FormulaBase<M, Inputs, Reference::kRunningMax> {
  using V = typename M::Value;
  static constexpr bool kMaps = false, kSecondMaximum = false;
  static constexpr int kPerSlice = Read + Written, kReadPerSlice = Read;

  using Factors = NoFactors;
  static GRADOPS_INLINE Factors prepare(const V* /*inputs*/, const FormulaOptions&) { return {}; }
  template <class Second>
  static GRADOPS_INLINE V magnitude(V x, Second, NoFactors = {}) {
    return x;
  }
  // Turns the largest `magnitude` of some elements into their maximum. A costly rising function is
  // thus applied once, not to each element.
  template <class Given>
  static GRADOPS_INLINE V maximum_at(V magnitude, const Given&) {
    return magnitude;
  }
};

// Instead of `term` and `finish`, a formula that only maps defines
//
//   Factors prepare(inputs, label, options)   from its kPerSlice inputs, of which a null one is 1
template <class M, int PerSlice, int Inputs = 1>
struct MapOnly : FormulaBase<M, Inputs, Reference::kNone> {
  static constexpr bool kReduces = false;
  static constexpr int kPerSlice = PerSlice, kReadPerSlice = PerSlice;
};

// Adding 0 keeps the compiler from fusing the product with the subtraction of a rounded maximum,
// after which the largest logit would differ from the maximum.
template <class V>
GRADOPS_INLINE V rounded_product(V a, V b) {
  return a * b + V{};
}

// log(1 + x), where x may be tiny.
template <class M, class V>
GRADOPS_INLINE V log_one_plus(V x) {
  const V sum = x + 1;
  // The quotient undoes the rounding of `sum`.
  return sum == M::splat(1) ? x : M::exact_log(sum) * (x / (sum - 1));
}

// Writes the maximum, the sum of exponentials, and the result.
template <class M>
struct LogSumExp : ReduceOnly<M, 3> {
  using V = typename M::Value;
  // Equal infinities count as a difference of 0, or +inf would give NaN.
  static GRADOPS_INLINE V rescale(V from, V to) {
    return M::exp_of_gap(from == to ? M::splat(0) : from - to);
  }
  static GRADOPS_INLINE V term(V x, V, V maximum) { return rescale(x, maximum); }
  static GRADOPS_INLINE void conclude(V maximum, V sum, const V*, Label<M>, const FormulaOptions&,
                                      V* outputs) {
    outputs[0] = maximum;
    outputs[1] = sum;
    outputs[2] = maximum + M::exact_log(sum);
  }
};

// Reads the first two outputs of LogSumExp, and the upstream gradient.
template <class M>
struct LogSumExpGrad : MapOnly<M, 3> {
  using V = typename M::Value;
  struct Factors {
    V maximum, scale;
  };
  static GRADOPS_INLINE Factors prepare(const V* inputs, Label<M>, const FormulaOptions& options) {
    const V scale = inputs[2] * M::inverse(inputs[1]);
    return {inputs[0], options.safe ? (inputs[1] == M::splat(0) ? M::splat(0) : scale) : scale};
  }
  static GRADOPS_INLINE V map(V x, V, Factors f) { return M::exp_of_gap(x - f.maximum) * f.scale; }
};

// Writes the maximum, the excess of the sum of exponentials over 1, the loss, and its weight in a
// mean. The label's own term is kept apart, because beside its 1 the terms of a confident
// prediction would be lost, and they are its whole gradient.
template <class M, bool kSmooths>
struct CrossEntropyOf : ReduceOnly<M, 4> {
  using V = typename M::Value;
  using Scalar = typename M::Scalar;
  static constexpr bool kLabelled = true, kWeighsClasses = kSmooths;
  enum Side : uint8_t { kLabelLogit, kGaps, kWeights };
  static constexpr int kSideSums = kSmooths ? 3 : 1;

  static GRADOPS_INLINE V rescale(V from, V to) { return M::exp_of_gap(from - to); }
  static GRADOPS_INLINE V add(V* sides, V x, Class<M> of, V maximum, NoFactors) {
    const V exponential = M::exp_of_gap(x - maximum);
    sides[kLabelLogit] = of.is_label ? x : sides[kLabelLogit];
    if constexpr (kSmooths) {
      sides[kGaps] -= of.weight * (x - maximum);
      sides[kWeights] += of.weight;
    }
    return of.is_label ? M::splat(0) : exponential;
  }
  static GRADOPS_INLINE void raise_sides(V* sides, V, V rise, V) {
    if constexpr (kSmooths)
      sides[kGaps] += sides[kWeights] == M::splat(0) ? M::splat(0) : sides[kWeights] * rise;
  }

  static GRADOPS_INLINE void conclude(V maximum, V others, const V* sides, Label<M> label,
                                      const FormulaOptions& options, V* outputs) {
    const V gap = sides[kLabelLogit] - maximum;
    const V excess = others + (M::exp_of_gap(gap) - 1), log_sum = log_one_plus<M>(excess);
    V loss = label.weight * (log_sum - gap);
    if constexpr (kSmooths) {
      loss = static_cast<Scalar>(options.class_share) * (sides[kGaps] + sides[kWeights] * log_sum) +
             (options.label_share == 0 ? M::splat(0)
                                       : static_cast<Scalar>(options.label_share) * loss);
    }
    outputs[0] = maximum;
    outputs[1] = excess;
    outputs[2] = label.counts ? loss : M::splat(0);
    outputs[3] = label.weight;
  }
};

template <class M>
struct CrossEntropy : CrossEntropyOf<M, false> {};
template <class M>
struct SmoothedCrossEntropy : CrossEntropyOf<M, true> {};

// Reads the first two outputs of CrossEntropy, the upstream gradient, and that gradient's divisor.
template <class M>
struct CrossEntropyGrad : MapOnly<M, 4> {
  using V = typename M::Value;
  using Scalar = typename M::Scalar;
  static constexpr bool kLabelled = true, kWeighsClasses = true;
  struct Factors {
    V maximum, scale;
    V at_label;   // the label's gradient if its logit is the maximum, without `per_class`
    V per_class;  // what smoothing takes from a class of weight 1
  };
  static GRADOPS_INLINE Factors prepare(const V* inputs, Label<M> label,
                                        const FormulaOptions& options) {
    const auto counted = [&](V factor) { return label.counts ? factor : M::splat(0); };
    const V excess = inputs[1], grad = inputs[2] * M::inverse(inputs[3]);
    const V share = M::splat(static_cast<Scalar>(options.class_share));
    const V own = static_cast<Scalar>(options.label_share) * label.weight;
    const V spread = share * label.weight_sum, per_term = grad * M::inverse(excess + 1);
    return {inputs[0], counted(per_term * (own + spread)),
            counted(per_term * (spread - own * excess)), counted(grad * share)};
  }
  static GRADOPS_INLINE V map(V x, Class<M> of, Factors f) {
    // The minimum drops a NaN, so that an ignored slice gets zeros. A slice that counts still gets
    // the NaN, through its factors.
    const V term = M::exp_of_gap(M::min(M::splat(0), x - f.maximum));
    return (of.is_label ? (term - 1) * f.scale + f.at_label : term * f.scale) -
           f.per_class * of.weight;
  }
};

}  // namespace gradops
