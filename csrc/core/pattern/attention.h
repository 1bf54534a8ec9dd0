// What the attention operators hand to an engine. There is at least one batch and one head; any
// other extent, a width included, may be 0.
#pragma once

#include "core/pattern/plan.h"
#include "core/pattern/scores.h"

namespace gradops {

// The widest head that the fused kernels take: kMostUsualHeadWidth in float64, and otherwise
// kMostHeadWidth. A warp must hold the head in registers.
constexpr int kMostUsualHeadWidth = 256, kMostHeadWidth = 1024;

// The operands of core/pattern/scores.h, or their gradients. Those that a score does not take, or a
// call does not have, are null.
struct AttentionOperands {
  HeadOperand row;         // by row
  HeadOperand col, value;  // by column, with one head for each group of heads
  // By entry, in the caller's order. Only `bias` may be in the accumulation type.
  HeadOperand bias, edge_key, edge_value;
  // Shared by all rows and columns. `scale` is in the accumulation type, and replaces the constant
  // scale.
  HeadOperand att, scale;
};

struct AttentionProblem {
  Score score{};
  Dtype type{};
  int64_t batches = 1, heads = 1;
  int64_t group = 1;  // head h reads head h / group of `col` and `value`
  AttentionOperands in;
  double scale = 1, negative_slope = 0;
  Dropout dropout;
};

// out = Σ dropout(softmax(score)) * (value + edge_value). An empty or fully masked row gives zeros.
struct AttentionView {
  AttentionProblem problem;
  PlannedLines rows;
  HeadOperand out;     // by row
  HeadOperand scores;  // by entry, in the accumulation type; written if not null
};

// The backward pass computes the softmax again, and so needs no result of the forward pass.
struct AttentionGradView {
  AttentionProblem problem;
  PlannedLines rows, columns;
  HeadOperand out_grad;      // by row
  HeadOperand weights_grad;  // by entry, of the weights before dropout; may be null
  // Contiguous, and written in full. Those of `row`, `col` and `value` are given whenever the
  // operand is, and the others if they are wanted. Two are in the accumulation type and are left
  // for the caller to sum over their index: that of `att` is by column, and that of `scale` by row.
  AttentionOperands grads;
};

}  // namespace gradops
