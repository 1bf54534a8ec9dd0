// The derivatives of aggregation in differentiable steps, for higher derivatives and forward mode.
#pragma once

#include "ops/message/aggregation.h"

namespace gradops {

// `forward` gives the statistics and the ReLU's signs. Of `forward.out`, the values are not read.
class ComposedAggregation {
 public:
  ComposedAggregation(const Aggregation& call, const Aggregated& forward);

  ByPart gradients(const Tensor& grad, uint32_t wanted) const;
  Tensor tangent(const ByPart& changes) const;

 private:
  Tensor inputs_of(const Tensor& x, const Tensor& edge) const;
  Tensor with_channels(const Tensor& weights) const;
  Tensor through_activation(const Tensor& change) const;
  Tensor times_weights(const Tensor& x) const;
  Tensor times_slopes(const Tensor& x) const;
  void find_slopes(const Tensor& statistics);

  const Aggregation& call_;
  const Tensor model_;
  // These four have a row for each entry. An undefined factor counts as 1.
  Tensor activated_, is_shut_;
  Tensor by_message_, by_t_;  // the derivatives of the entry's row of the result
};

}  // namespace gradops
