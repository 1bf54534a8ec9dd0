// GATv2's score is linear once the slopes M[e] of leaky_relu at row[i] + (col[j] + edge[e]) are
// held constant, as they are in every derivative.
#pragma once

#include "ops/attention/pattern.h"

namespace gradops {

// Features for each row, each column and, unless undefined, each entry.
struct SideFeatures {
  Tensor row, col, edge;
};

// Two linear maps that are each other's transpose, differentiable to any order. The slopes are
// stored only if there is an `edge` operand, which is as large as they are.
class Slopes {
 public:
  Slopes(const Pattern& pattern, SideFeatures at, double negative_slope);

  // M[e] · (x.row[i] + x.col[j] + x.edge[e]) for each entry and head.
  Tensor scores(const SideFeatures& x) const;
  // The sums of weights[e] * M[e] over each row, each column and each single entry.
  SideFeatures sums(const Tensor& weights) const;

 private:
  struct Stored;

  Pattern pattern_;
  SideFeatures at_;
  double negative_slope_;
  std::shared_ptr<const Stored> stored_;
};

}  // namespace gradops
