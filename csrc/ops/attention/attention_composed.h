// Attention in steps that autograd can follow.
#pragma once

#include "ops/attention/attention.h"
#include "ops/attention/slopes.h"

namespace gradops {

// For higher derivatives, forward mode, and heads that are too wide for the fused kernels. It works
// in at least float32. No temporary with a row for each entry is larger than [entries, heads],
// unless an operand is.
class ComposedAttention {
 public:
  explicit ComposedAttention(const Attention& given);

  Attended results(bool return_weights) const;
  ByRole gradients(const Attended& grads, uint32_t wanted) const;
  Attended tangents(const ByRole& of_operands) const;

 private:
  // The operands in the accumulation type, with every dim, and with `col` and `value` for each
  // head.
  ByRole widened(const ByRole& operands) const;
  // Turns the gradient of a `widened` operand into the gradient of the operand as it was given.
  Tensor narrowed(Role role, Tensor gradient) const;

  // own[i] · (other[j] + edge[e]), and each row's sum of weights[e] * (other[j] + edge[e]).
  Tensor dots(const Tensor& own, const Tensor& other, const Tensor& edge) const;
  Tensor sums(const Tensor& weights, const Tensor& other, const Tensor& edge) const;
  // weights[e] * own[i]
  Tensor spread(const Tensor& weights, const Tensor& own) const;

  // The logits before their scale and bias. They are linear in `factor`, which is `row` for a dot
  // product and `att` for GATv2, and in the rest, which are taken from `x`.
  Tensor pairs(const ByRole& factor, const ByRole& x) const;
  ByRole pair_gradients(const Tensor& pair_grads, const Pattern& columns, uint32_t wanted) const;

  Tensor scaled(const Tensor& x) const;
  Tensor kept(const Tensor& x) const { return dropout_.defined() ? x.mul(dropout_) : x; }
  Tensor sloped(const Tensor& x) const { return gat_slopes_.defined() ? x.mul(gat_slopes_) : x; }

  WithoutAutocast exact_dtypes_;
  const Attention& given_;
  const ByRole in_;
  std::optional<Pattern> over_entries_;
  std::optional<Slopes> gatv2_slopes_;
  Tensor pairs_, gat_slopes_, weights_, dropout_;
};

}  // namespace gradops
