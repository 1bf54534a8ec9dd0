// Derivatives of softmax, log-softmax and their gradients, for any way of grouping elements.
//
// `Groups` provides sum(x), which broadcasts back to x's shape, and gradient(grad, out).
#pragma once

#include <ATen/TensorOperators.h>

#include "core/slice/registry.h"
#include "ops/framework/derivative.h"

namespace gradops {

struct SoftmaxKind {
  bool log = false, safe = false;

  const char* name() const { return log ? "log_softmax" : "softmax"; }
  Formula forward() const { return log ? Formula::kLogSoftmax : Formula::kSoftmax; }
  Formula backward() const {
    return !log   ? Formula::kSoftmaxGrad
           : safe ? Formula::kSafeLogSoftmaxGrad
                  : Formula::kLogSoftmaxGrad;
  }
  FormulaOptions options() const { return {0, false, safe}; }
};

template <class Groups>
class SoftmaxDerivatives {
 public:
  SoftmaxDerivatives(Groups groups, SoftmaxKind kind, const Tensor& out)
      : groups_(std::move(groups)), kind_(kind), out_(wide(out)) {}

  // The forward's Jacobian times `tangent`. The gradient op applies the Jacobian's transpose, so
  // this is also the gradient op's derivative with respect to `grad`.
  Tensor push_forward(const Tensor& tangent) const {
    const Tensor t = wide(tangent).to(out_.scalar_type());
    if (!kind_.log) return groups_.gradient(t, out_);
    const Tensor probability = out_.exp(), result = t - groups_.sum(t * probability);
    return kind_.safe ? result.masked_fill(groups_.sum(probability) == 0, 0) : result;
  }

  Tensors gradient_vjp(const Call& call, const Tensor& upstream) const {
    Tensors result(2);
    if (call.needs(0)) result[0] = push_forward(upstream);
    if (call.needs(1)) {
      const Tensor grad = wide(call.tensor(0)), u = wide(upstream);
      result[1] =
          kind_.log ? through_exp(grad, u) : u * centred(grad) - grad * groups_.sum(u * out_);
    }
    return result;
  }

  Tensor gradient_jvp(const Call& call, const Tensors& tangents) const {
    const Tensor grad = wide(call.tensor(0)), t = wide(tangents[1]);
    return groups_.gradient(wide(tangents[0]), out_) +
           (kind_.log ? through_exp(grad, t) : t * centred(grad) - out_ * groups_.sum(t * grad));
  }

 private:
  Tensor centred(const Tensor& grad) const { return grad - groups_.sum(grad * out_); }
  Tensor through_exp(const Tensor& grad, const Tensor& change) const {
    return -change * out_.exp() * groups_.sum(grad);
  }

  Groups groups_;
  SoftmaxKind kind_;
  Tensor out_;
};

}  // namespace gradops
