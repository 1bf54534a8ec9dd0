// What the unfused steps of attention hand to an engine. Their walk needs no plan, so it serves a
// sparse matrix that is seen only once. On CUDA a Pattern's spmm runs as an aggregation. There is
// at least one batch, head and line, and no operand is `wide`.
#pragma once

#include "core/pattern/operands.h"

namespace gradops {

struct ProductShape {
  Dtype type{};
  Lines lines;
  int64_t batches = 1, heads = 1;
};

// dots[e] = own[line] · other[partner]
struct SddmmView {
  ProductShape shape;
  HeadOperand own, other, dots;
};

// sums[line] = Σ weights[e] * features[partner]
struct SpmmView {
  ProductShape shape;
  HeadOperand weights, features, sums;
};

// Writes what dropout multiplies each weight by, as a contiguous [batches, places] of `type`.
struct DropoutFactorsView {
  Dtype type{};
  int64_t batches = 1, places = 0;
  Dropout dropout;
  void* factors = nullptr;
};

}  // namespace gradops
