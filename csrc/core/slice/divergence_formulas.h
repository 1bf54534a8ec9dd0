// Divergences between the softmaxes of two rows of logits, and their gradient.
#pragma once

#include <limits>

#include "core/slice/one_way_formulas.h"

namespace gradops {

// 0 for a weight of 0, whatever the value.
template <class M, class V>
GRADOPS_INLINE V weighted(V weight, V value) {
  return weight == 0 ? M::splat(0) : weight * value;
}

// KL(softmax(a) ‖ softmax(b)) in one pass. Writes each input's maximum and the logarithm of its sum
// of exponentials. Then it writes the divergence twice, to match JensenShannon's two outputs.
template <class M>
struct KullbackLeibler : ReduceOnly<M, 6, 0, 2> {
  using V = typename M::Value;
  using Scalar = typename M::Scalar;
  static constexpr Scalar kInfinity = std::numeric_limits<Scalar>::infinity();
  // With gap = logit - maximum, kDifferences sums term * (a's gap - b's gap). It may overflow on
  // masked logits whose terms later vanish, so kInfinities counts true infinities apart.
  enum Side : uint8_t { kSecondMax, kSecondSum, kDifferences, kInfinities };
  static constexpr int kSideSums = 4;
  static constexpr bool kSecondMaximum = true;

  struct Factors {
    V scale;
  };
  static GRADOPS_INLINE Factors prepare(const V*, const FormulaOptions& options) {
    return {M::splat(static_cast<Scalar>(options.scale))};
  }
  static GRADOPS_INLINE V second_magnitude(V x, const Factors& f) {
    return rounded_product(x, f.scale);
  }
  static GRADOPS_INLINE V magnitude(V a, V, const Factors& f) { return second_magnitude(a, f); }

  static GRADOPS_INLINE V rescale(V from, V to) { return M::exp_of_gap(from - to); }
  static GRADOPS_INLINE V add(V* sides, V a, V b, V maximum, const Factors& f) {
    const V first = second_magnitude(a, f), second = second_magnitude(b, f);
    const V gap = first - maximum, second_gap = second - sides[kSecondMax];
    const V term = M::exp_of_gap(gap);
    sides[kSecondSum] += M::exp_of_gap(second_gap);
    sides[kDifferences] += weighted<M>(term, gap - second_gap);
    const V if_ruled_out = first > -kInfinity ? M::splat(1) : sides[kInfinities];
    sides[kInfinities] = second == -kInfinity ? if_ruled_out : sides[kInfinities];
    return term;
  }
  static GRADOPS_INLINE void raise_sides(V* sides, V sum, V rise, V factor) {
    sides[kDifferences] = weighted<M>(factor, sides[kDifferences] - sum * rise);
  }
  static GRADOPS_INLINE void raise_second(V* sides, V sum, V to) {
    sides[kSecondSum] *= rescale(sides[kSecondMax], to);
    sides[kDifferences] += weighted<M>(sum, to - sides[kSecondMax]);
    sides[kSecondMax] = to;
  }

  static GRADOPS_INLINE void conclude(V maximum, V sum, const V* sides, Label<M>,
                                      const FormulaOptions&, V* outputs) {
    outputs[0] = maximum;
    outputs[1] = M::exact_log(sum);
    outputs[2] = sides[kSecondMax];
    outputs[3] = M::exact_log(sides[kSecondSum]);
    const V mean = sides[kInfinities] > 0 ? M::splat(kInfinity) : sides[kDifferences] / sum;
    outputs[4] = outputs[5] = mean + (outputs[3] - outputs[1]);
  }
};

// A class's probability under the student, the teacher and their mixture.
template <class M>
struct Mixture {
  using V = typename M::Value;
  using Scalar = typename M::Scalar;
  static constexpr Scalar kLeastNormal = std::numeric_limits<Scalar>::min();

  struct Row {
    V scale, teacher_share, student_share;
    V student_maximum, student_log_sum, teacher_maximum, teacher_log_sum;
  };
  // The first four inputs are KullbackLeibler's first four outputs, with the student as `a`.
  static GRADOPS_INLINE Row row_of(const V* inputs, const FormulaOptions& options) {
    const auto each = [](double x) { return M::splat(static_cast<Scalar>(x)); };
    return {each(options.scale),
            each(options.teacher_share),
            each(1 - options.teacher_share),
            inputs[0],
            inputs[1],
            inputs[2],
            inputs[3]};
  }

  V log_student, log_teacher, student, teacher, log_mixed;

  GRADOPS_INLINE Mixture(V a, V b, const Row& row)
      : log_student(rounded_product(a, row.scale) - row.student_maximum - row.student_log_sum),
        log_teacher(rounded_product(b, row.scale) - row.teacher_maximum - row.teacher_log_sum),
        student(M::exp_of_gap(log_student)),
        teacher(M::exp_of_gap(log_teacher)),
        log_mixed(
            M::log(row.student_share * student + row.teacher_share * teacher + kLeastNormal)) {}
};

// A second pass, which reads Mixture's four inputs. Writes the student's divergence from the
// mixture, and the weighted sum of that and the teacher's. Probabilities need no maximum.
template <class M>
struct JensenShannon : ReduceOnly<M, 2, 4, 2> {
  using V = typename M::Value;
  using Scalar = typename M::Scalar;
  using Factors = typename Mixture<M>::Row;
  static constexpr int kSideSums = 1;

  static GRADOPS_INLINE Factors prepare(const V* inputs, const FormulaOptions& options) {
    return Mixture<M>::row_of(inputs, options);
  }
  static GRADOPS_INLINE V magnitude(V, V, const Factors&) { return M::splat(0); }
  static GRADOPS_INLINE V rescale(V, V) { return M::splat(1); }
  static GRADOPS_INLINE void raise_sides(V*, V, V, V) {}
  static GRADOPS_INLINE V add(V* sides, V a, V b, V, const Factors& row) {
    const Mixture<M> p(a, b, row);
    sides[0] += weighted<M>(p.teacher, p.log_teacher - p.log_mixed);
    return weighted<M>(p.student, p.log_student - p.log_mixed);
  }
  static GRADOPS_INLINE void conclude(V, V sum, const V* sides, Label<M>,
                                      const FormulaOptions& options, V* outputs) {
    outputs[0] = sum;
    outputs[1] = static_cast<Scalar>(options.teacher_share) * sides[0] +
                 static_cast<Scalar>(1 - options.teacher_share) * sum;
  }
};

// The student's gradient. After Mixture's four inputs it reads the student's divergence from the
// mixture, and the upstream gradient. A teacher's share of 0 stands for KL(teacher ‖ student), and
// one of 1 for KL(student ‖ teacher).
template <class M>
struct DivergenceGrad : MapOnly<M, 6, 2> {
  using V = typename M::Value;
  using Scalar = typename M::Scalar;
  struct Factors {
    typename Mixture<M>::Row row;
    V divergence, upstream;
  };

  static GRADOPS_INLINE Factors prepare(const V* inputs, Label<M>, const FormulaOptions& options) {
    const double share = options.teacher_share == 1 ? 1 : 1 - options.teacher_share;
    return {Mixture<M>::row_of(inputs, options), inputs[4],
            inputs[5] * static_cast<Scalar>(share * options.scale)};
  }
  static GRADOPS_INLINE V map(V a, V b, const Factors& f) {
    const Mixture<M> p(a, b, f.row);
    const V log_other = f.row.student_share == 0 ? p.log_teacher : p.log_mixed;
    const V from_other = weighted<M>(p.student, p.log_student - log_other - f.divergence);
    return (f.row.teacher_share == 0 ? p.student - p.teacher : from_other) * f.upstream;
  }
};

}  // namespace gradops
