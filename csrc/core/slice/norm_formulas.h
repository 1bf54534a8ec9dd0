// RMS and layer normalisation: the formulas with an operand and a sum for each column.
#pragma once

#include "core/common.h"

namespace gradops {

// A number for each column, in the rows' type or, if `wide`, in the accumulation type.
struct ColumnOperand {
  void* data = nullptr;
  bool wide = false;
};

// `rows` contiguous runs of `width` elements. There is at least one of each.
struct NormView {
  Dtype type{};
  int64_t rows = 0, width = 0;
  bool centres = false;  // whether a row's mean is subtracted
  double eps = 0, weight_offset = 0;
  const void* x = nullptr;
  int64_t x_pitch = 0;
  ColumnOperand weight, bias;  // null ones count as 1 and 0
  void* result = nullptr;      // contiguous
};

// A row's statistics are found again, which costs less than reading them would. The result is the
// gradient of `x`. Each gradient is written if it is not null.
struct NormGradView : NormView {
  const void* grad = nullptr;
  int64_t grad_pitch = 0;
  ColumnOperand weight_grad, bias_grad;

  GRADOPS_INLINE int column_sums() const {
    return bias_grad.data != nullptr ? 2 : weight_grad.data != nullptr;
  }
};

// Below, `centred` is an element less its row's mean, and `pulled` is the upstream gradient times
// the weight. Without centring, the means of the row and of `pulled` count as 0.
template <class M>
struct NormalisedRow {
  using V = typename M::Value;
  using A = typename M::Scalar;

  V inverse_deviation;

  GRADOPS_INLINE NormalisedRow(V mean_square, A eps)
      : inverse_deviation(M::inverse_root(mean_square + eps)) {}
  GRADOPS_INLINE V unit(V centred) const { return centred * inverse_deviation; }
};

template <class M>
struct NormalisedRowGrad : NormalisedRow<M> {
  using V = typename M::Value;

  V mean_pulled, along;

  // `mean_product` is the row's mean of `pulled * centred`.
  GRADOPS_INLINE NormalisedRowGrad(V mean_square, typename M::Scalar eps, V mean_pulled,
                                   V mean_product)
      : NormalisedRow<M>(mean_square, eps),
        mean_pulled(mean_pulled),
        along(mean_product * this->inverse_deviation) {}
  GRADOPS_INLINE V gradient(V pulled, V unit) const {
    return (pulled - mean_pulled - unit * along) * this->inverse_deviation;
  }
};

namespace cpu {
void run(const NormView& view);
void run(const NormGradView& view);
}  // namespace cpu

namespace cuda {
class Context;
void run(const NormView& view, Context& context);
void run(const NormGradView& view, Context& context);
}  // namespace cuda

}  // namespace gradops
