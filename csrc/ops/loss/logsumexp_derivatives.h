// Derivatives of log-sum-exp and of its gradient, for any way of grouping elements.
//
// The forward operator takes the input first, and returns the result, the maximum and the sum. The
// backward operator begins with the upstream gradient, the input, the maximum and the sum. The last
// two only save reading the input twice, and so get no gradient.
//
// Both operators end with the arguments that describe the groups. `Groups` is made from a call and
// the position of the first of those. It provides gradient(grad, input, maximum, sum), total(x)
// with a value for each group, and sum(x), which broadcasts back to x's shape.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/ones_like.h>

#include "ops/framework/derivative.h"

namespace gradops {

template <class Groups>
class LogSumExpDerivatives {
 public:
  // `saved` has a bit for each tensor among the arguments that describe the groups, counted from 0.
  static Derivative of_result(const char* name, uint32_t saved) {
    return {name,
            1,
            positions(0) | saved << 1,
            positions(1, 2),
            [](const Call& call, const Tensors& grads) -> Tensors {
              return {Groups(call, 1).gradient(strided_grad(grads[0]), call.tensor(0),
                                               call.outputs[1], call.outputs[2])};
            },
            [](const Call& call, const Tensors& tangents) -> Tensors {
              const LogSumExpDerivatives at(Groups(call, 1), call.tensor(0), call.outputs[1],
                                            call.outputs[2]);
              return {at.through_probabilities(tangents[0])};
            },
            nullptr,
            positions(1, 2)};
  }

  static Derivative of_gradient(const char* name, uint32_t saved) {
    return {name,
            2,
            positions(0, 1, 2, 3) | saved << 4,
            positions(),
            [](const Call& call, const Tensors& grads) -> Tensors {
              const LogSumExpDerivatives at(call);
              const Tensor change = strided_grad(grads[0]);
              return {call.needs(0) ? at.through_probabilities(change) : Tensor(),
                      call.needs(1) ? at.curvature(call.tensor(0), change) : Tensor()};
            },
            [](const Call& call, const Tensors& tangents) -> Tensors {
              const LogSumExpDerivatives at(call);
              return {at.gradient(tangents[0]) + at.curvature(call.tensor(0), tangents[1])};
            },
            nullptr,
            positions(),
            unread_upstream};
  }

 private:
  LogSumExpDerivatives(Groups groups, const Tensor& input, Tensor maximum, Tensor sum)
      : groups_(std::move(groups)),
        input_(wide(input)),
        maximum_(std::move(maximum)),
        sum_(std::move(sum)),
        probabilities_(gradient(at::ones_like(sum_))) {}
  explicit LogSumExpDerivatives(const Call& call)
      : LogSumExpDerivatives(Groups(call, 4), call.tensor(1), call.tensor(2), call.tensor(3)) {}

  Tensor gradient(const Tensor& grad) const {
    return groups_.gradient(grad, input_, maximum_, sum_);
  }
  Tensor through_probabilities(const Tensor& change) const {
    return groups_.total(probabilities_ * change);
  }
  Tensor curvature(const Tensor& grad, const Tensor& change) const {
    return gradient(grad) * (change - groups_.sum(probabilities_ * change));
  }

  Groups groups_;
  Tensor input_, maximum_, sum_, probabilities_;
};

}  // namespace gradops
