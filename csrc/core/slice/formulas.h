// The mathematics of every reduce-then-map operator, written once for all engines.
#pragma once

#include "core/common.h"
#include "core/slice/options.h"

namespace gradops {

// A slice's reference is the value that `term` gets beside each element. This names its source.
enum class Reference : uint8_t {
  kNone,
  kRunningMax,  // the largest `magnitude` so far
  kSliceInput,  // an operand with one value for each slice
};

struct NoFactors {};

// The base of every formula. A formula is a template over `M`, the device's arithmetic, whose
// `Value` (V) is a scalar on CUDA and a SIMD vector on the CPU. So it chooses with `?:`, never with
// `if`. For elements `a` and `b` of its one or two inputs, it defines as static functions:
//
//   V term(a, b, reference)                   what an element adds to its slice's sum
//   Factors finish(reference, sum, options)   all that `map` needs to know of the slice
//   V map(a, b, factors)                      the element's result
//
// An engine may add the terms in any order, and may call `finish` more than once. What a formula
// declares obliges it to define more:
//
//   Reference::kRunningMax   V magnitude(a, b), and V rescale(from, to): the factor that moves a
//                            sum from one maximum to a higher one
//   Reference::kSliceInput   V reference_of(slice_input, options)
//   kWritesSliceOutput       the member `Factors::slice_output`
//   kMapScalesTerm           the member `Factors::inverse_sum`, and V term_factor(factors, m): what
//                            turns a term taken against the maximum m into a result
//
// Formulas that only reduce or only map are in one_way_formulas.h.
template <class M, int Inputs, Reference Source>
struct FormulaBase {
  using Math = M;
  using Value = typename M::Value;
  static constexpr int kInputs = Inputs;
  static constexpr Reference kReference = Source;
  static constexpr bool kReadsSliceInput = Source == Reference::kSliceInput;
  static constexpr bool kWritesSliceOutput = false;
  static constexpr int kPerSlice = kReadsSliceInput;  // operands with one value for each slice
  static constexpr int kReadPerSlice = kPerSlice;     // how many leading ones are read, not written
  static constexpr bool kReduces = true, kMaps = true;
  static constexpr int kSideSums = 0;
  // Each slice has a label, which names one of its elements, and `b` is then a `Class`.
  static constexpr bool kLabelled = false, kWeighsClasses = false;
  // If false, a pass that only reduces need not read the second input.
  static constexpr bool kReducesSecond = Inputs == 2;
  // The result is a multiple of the term, so an engine may keep the term instead of calling `map`.
  static constexpr bool kMapScalesTerm = false;
  // Where a running maximum starts.
  static constexpr typename M::Scalar kLowestMax = kMaxOfNothing<typename M::Scalar>;
  // Every term lies in [0, 1], so a sum in fixed point need not look for its scale first. On
  // segments, only such a formula's terms may depend on the maximum.
  static constexpr bool kTermsAtMostOne = false;
};

// For formulas whose only factor is the sum itself.
template <class M, int Inputs>
struct PlainSum : FormulaBase<M, Inputs, Reference::kNone> {
  using V = typename M::Value;
  using Factors = V;
  static GRADOPS_INLINE V finish(V /*reference*/, V sum, const FormulaOptions&) { return sum; }
};

template <class M>
struct SoftmaxGrad : PlainSum<M, 2> {
  using V = typename M::Value;
  static GRADOPS_INLINE V term(V grad, V out, V) { return grad * out; }
  static GRADOPS_INLINE V map(V grad, V out, V sum) { return out * (grad - sum); }
};

template <class M>
struct LogSoftmaxGrad : PlainSum<M, 2> {
  using V = typename M::Value;
  static constexpr bool kReducesSecond = false;
  static GRADOPS_INLINE V term(V grad, V, V) { return grad; }
  static GRADOPS_INLINE V map(V grad, V out, V sum) { return grad - M::exp(out) * sum; }
};

// Gives every element its slice's sum. Higher derivatives of the segment ops are built on it.
template <class M>
struct SpreadSum : PlainSum<M, 1> {
  using V = typename M::Value;
  static GRADOPS_INLINE V term(V x, V, V) { return x; }
  static GRADOPS_INLINE V map(V, V, V sum) { return sum; }
};

// As LogSoftmaxGrad, but 0 on a slice whose output is all -inf, which its maximum reveals.
template <class M>
struct SafeLogSoftmaxGrad : FormulaBase<M, 2, Reference::kRunningMax> {
  using V = typename M::Value;
  struct Factors {
    V maximum, sum;
  };
  static GRADOPS_INLINE V magnitude(V, V out) { return out; }
  static GRADOPS_INLINE V rescale(V, V) { return M::splat(1); }
  static GRADOPS_INLINE V term(V grad, V, V) { return grad; }
  static GRADOPS_INLINE Factors finish(V maximum, V sum, const FormulaOptions&) {
    return {maximum, unless_masked(sum, maximum)};
  }
  static GRADOPS_INLINE V map(V grad, V out, Factors f) {
    return unless_masked(grad, f.maximum) - M::exp(out) * f.sum;
  }

 private:
  static GRADOPS_INLINE V unless_masked(V value, V maximum) {
    return maximum > M::splat(SafeLogSoftmaxGrad::kLowestMax) ? value : M::splat(0);
  }
};

template <class M>
struct SumOfExponentials : FormulaBase<M, 1, Reference::kRunningMax> {
  using V = typename M::Value;
  static constexpr bool kTermsAtMostOne = true;
  static GRADOPS_INLINE V magnitude(V x, V) { return x; }
  static GRADOPS_INLINE V rescale(V from, V to) { return M::exp_of_gap(from - to); }
  static GRADOPS_INLINE V term(V x, V, V maximum) { return M::exp_of_gap(x - maximum); }

 protected:
  // The largest element's term is 1, so the tiny addend matters only in a slice that is all -inf.
  static GRADOPS_INLINE V divisor(V sum, const FormulaOptions& options) {
    return sum + M::splat(options.safe ? FloatLayout<typename M::Scalar>::kSmallestNormal : 0);
  }
};

template <class M>
struct Softmax : SumOfExponentials<M> {
  using V = typename M::Value;
  static constexpr bool kMapScalesTerm = true;
  struct Factors {
    V maximum, inverse_sum;
  };
  static GRADOPS_INLINE Factors finish(V maximum, V sum, const FormulaOptions& options) {
    return {maximum, M::inverse_of_normal(Softmax::divisor(sum, options))};
  }
  static GRADOPS_INLINE V map(V x, V, Factors f) {
    return M::exp_of_gap(x - f.maximum) * f.inverse_sum;
  }
  static GRADOPS_INLINE V term_factor(Factors f, V term_maximum) {
    return map(term_maximum, term_maximum, f);
  }
};

template <class M>
struct LogSoftmax : SumOfExponentials<M> {
  using V = typename M::Value;
  struct Factors {
    V maximum, log_sum;
  };
  static GRADOPS_INLINE Factors finish(V maximum, V sum, const FormulaOptions& options) {
    return {maximum, M::log(LogSoftmax::divisor(sum, options))};
  }
  static GRADOPS_INLINE V map(V x, V, Factors f) { return (x - f.maximum) - f.log_sum; }
};

// A norm can overflow while its gradient is still a normal number. Such a norm is stored negated
// and divided by kOverflowUnit, which puts it below kOverflowedBelow.
constexpr double kOverflowUnit = 0x1p64;
template <class A>
constexpr A kOverflowedBelow = -FloatLayout<A>::kLargest / A(2 * kOverflowUnit);

// x / norm. Squares are summed in units of a power of two near the largest element: that scaling
// is exact, and nothing overflows or underflows on the way.
template <class M>
struct Normalize : FormulaBase<M, 1, Reference::kRunningMax> {
  using V = typename M::Value;
  using Scalar = typename M::Scalar;
  using Layout = FloatLayout<Scalar>;
  static constexpr bool kWritesSliceOutput = true;
  static constexpr int kPerSlice = 1;
  static constexpr Scalar kLowestMax = Layout::kSmallestNormal;
  struct Factors {
    V per_unit, inverse_length;
    V slice_output;  // the norm
  };
  static GRADOPS_INLINE V magnitude(V x, V) {
    return M::from_bits(M::bits(x) & Layout::kExponentMask);
  }
  static GRADOPS_INLINE V rescale(V from, V to) { return square(unit(from) * per_unit(to)); }
  static GRADOPS_INLINE V term(V x, V, V maximum) { return square(x * per_unit(maximum)); }
  static GRADOPS_INLINE Factors finish(V maximum, V sum, const FormulaOptions& options) {
    const V min_norm = M::splat(static_cast<Scalar>(options.min_norm));
    const V top = M::max(maximum, magnitude(min_norm, min_norm));
    const V least = min_norm * per_unit(top);
    const V extra = options.adds_min_norm ? square(least) : M::splat(0);
    const V length = M::sqrt(sum * rescale(maximum, top) + extra);
    const V norm = length * unit(top);
    const V overflowed = length * (unit(top) * Scalar(-1 / kOverflowUnit));
    return {per_unit(top), M::inverse(length < least ? least : length),
            norm > M::splat(Layout::kLargest) ? overflowed : norm};
  }
  static GRADOPS_INLINE V map(V x, V, Factors f) { return x * f.per_unit * f.inverse_length; }

 private:
  static GRADOPS_INLINE V square(V x) { return x * x; }
  // Capped so that its inverse is a normal number too.
  static GRADOPS_INLINE V unit(V maximum) { return M::min(maximum, M::splat(1 / kLowestMax)); }
  static GRADOPS_INLINE V per_unit(V maximum) {
    return M::from_bits(2 * Layout::kOne - M::bits(unit(maximum)));
  }
};

// Reads the norm as its slice input. Works on x / norm throughout, because norm² overflows long
// before the gradient does.
template <class M>
struct NormGrad : FormulaBase<M, 2, Reference::kSliceInput> {
  using V = typename M::Value;
  struct Factors {
    V inverse_norm, projection;
  };
  // The inverse norm, negated where the norm is a constant.
  static GRADOPS_INLINE V reference_of(V norm, const FormulaOptions& options) {
    using Scalar = typename M::Scalar;
    const V min_norm = M::splat(static_cast<Scalar>(options.min_norm));
    const auto overflowed = norm < M::splat(kOverflowedBelow<Scalar>);
    const V inverse = M::inverse(overflowed ? norm : norm < min_norm ? -min_norm : norm);
    return inverse * (overflowed ? M::splat(Scalar(-1 / kOverflowUnit)) : M::splat(1));
  }
  static GRADOPS_INLINE V term(V grad, V x, V reference) { return x * reference * grad; }
  static GRADOPS_INLINE Factors finish(V reference, V sum, const FormulaOptions&) {
    const auto constant = reference < M::splat(0);
    return {constant ? -reference : reference, constant ? M::splat(0) : sum};
  }
  static GRADOPS_INLINE V map(V grad, V x, Factors f) {
    return (grad - x * f.inverse_norm * f.projection) * f.inverse_norm;
  }
};

}  // namespace gradops
