// How a row reduces its messages, for a scalar or a vector `M::Value` of channels. Each is the
// state of a reduction over some of the messages. A new state stands for none. Each has:
//
//   add(m, t), merge(other, t)
//   result(t)
//   divisor()                       of the result's gradient; a sum has none
//   slopes(share, m, row, t, ...)   the gradients that one message gives itself and t
//
// `share` is the gradient of the result divided by the row's divisor.
#pragma once

#include <limits>

#include "core/common.h"

namespace gradops {

enum class Reduction : uint8_t { kSum, kExtreme, kSoftmax };

// What the backward pass knows of a row.
template <class V>
struct ReducedRow {
  V reference, mean;
};

template <class V>
struct MessageSlopes {
  V by_message, by_t;
};

template <class M>
struct SumReduction {
  using V = typename M::Value;
  static constexpr Reduction kKind = Reduction::kSum;

  V sum{};

  GRADOPS_INLINE void add(V m, V /*t*/) { sum += m; }
  GRADOPS_INLINE void merge(const SumReduction& other, V /*t*/) { sum += other.sum; }
  GRADOPS_INLINE V result(V /*t*/) const { return sum; }
  static GRADOPS_INLINE MessageSlopes<V> slopes(V share, V /*m*/, ReducedRow<V> /*row*/, V /*t*/,
                                                bool /*holds_softmax_constant*/) {
    return {share, V{}};
  }
};

// The maximum if t is 1, and the minimum if it is -1.
template <class M>
struct ExtremeReduction {
  using V = typename M::Value;
  static constexpr Reduction kKind = Reduction::kExtreme;

  V reference = M::splat(-std::numeric_limits<typename M::Scalar>::infinity());  // t * m, or NaN
  V total{};  // how many messages equal the extreme

  GRADOPS_INLINE void add(V m, V t) { merge({t * m, M::splat(1)}, t); }
  GRADOPS_INLINE void merge(const ExtremeReduction& other, V /*t*/) {
    const V key = other.reference;
    // A NaN counts, so that only an empty row has no total.
    total = (key > reference ? V{} : total) + (key < reference ? V{} : other.total);
    reference = M::max_or_nan(reference, key);
  }
  GRADOPS_INLINE V result(V t) const { return total == 0 ? V{} : t * reference; }
  // A row that holds a NaN gives a NaN gradient to each of its messages, as `torch.amax` does.
  GRADOPS_INLINE V divisor() const {
    return reference == reference ? M::max(total, M::splat(1)) : reference;
  }
  static GRADOPS_INLINE MessageSlopes<V> slopes(V share, V m, ReducedRow<V> row, V t,
                                                bool /*holds_softmax_constant*/) {
    return {t * m < row.reference ? V{} : share, V{}};
  }
};

// Σ softmax(t * m) * m
template <class M>
struct SoftmaxReduction {
  using V = typename M::Value;
  static constexpr Reduction kKind = Reduction::kSoftmax;

  V reference{};  // the message with the largest t * m
  V total{};      // Σ exp(t * (m - reference))
  V weighted{};   // Σ exp(t * (m - reference)) * m

  GRADOPS_INLINE void add(V m, V t) { merge({m, M::splat(1), m}, t); }
  GRADOPS_INLINE void merge(const SoftmaxReduction& other, V t) {
    const V rise = gap(other.reference, reference, t);
    const auto wins = ((rise > 0) & (other.total > 0)) | (total == 0);
    const V factor = M::exp_of_gap(rise > 0 ? -rise : rise);
    total = wins ? total * factor + other.total : other.total * factor + total;
    weighted = wins ? weighted * factor + other.weighted : other.weighted * factor + weighted;
    reference = wins ? other.reference : reference;
  }
  GRADOPS_INLINE V result(V /*t*/) const { return total == 0 ? V{} : weighted / total; }
  GRADOPS_INLINE V divisor() const { return total == 0 ? M::splat(1) : total; }
  static GRADOPS_INLINE MessageSlopes<V> slopes(V share, V m, ReducedRow<V> row, V t,
                                                bool holds_softmax_constant) {
    const V weighted = share * M::exp_of_gap(gap(m, row.reference, t));
    const V centred = m - row.mean, moment = weighted * centred;
    return {holds_softmax_constant ? weighted : weighted + t * moment, moment * centred};
  }

 private:
  // A compiler may fuse the product that made `m` into the subtraction, so that m - reference is
  // not 0 even for the reference message itself.
  static GRADOPS_INLINE V gap(V m, V reference, V t) {
    return m == reference ? V{} : t * (m - reference);
  }
};

// Calls `visit` with an empty state of the reduction.
template <class M, class Visitor>
auto with_reduction(Reduction reduction, Visitor&& visit) {
  switch (reduction) {
    case Reduction::kSum:
      return visit(SumReduction<M>{});
    case Reduction::kExtreme:
      return visit(ExtremeReduction<M>{});
    case Reduction::kSoftmax:
      return visit(SoftmaxReduction<M>{});
  }
  __builtin_unreachable();
}

}  // namespace gradops
