// Truncation and its gradient. The gradient is ATen's fill, which already runs at memory speed.
#include <ATen/ops/trunc.h>
#include <ATen/ops/zeros_like.h>

#include "ops/framework/operators.h"
#include "ops/sparse/sparse_gradient.h"

namespace gradops {
namespace {

Tensor trunc_kernel(const Tensor& input) { return at::trunc(input); }

Tensor trunc_grad_kernel(const Tensor& grad) {
  TORCH_CHECK(!grad.is_complex() && grad.scalar_type() != at::kBool,
              "trunc_grad: grad must have a floating or an integer type, but is ",
              grad.scalar_type());
  return at::zeros_like(grad);
}

const Operator<decltype(trunc_grad_kernel)> kTruncGrad("gradops::trunc_grad");

Tensors zeros(const Call&, const Tensors& changes) { return {kTruncGrad(changes[0])}; }

const Derivative kTruncDerivative =
    with_sparse_arguments({"GradopsTruncBackward", 1, positions(), positions(), zeros, zeros});

}  // namespace

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define(library, "_trunc(Tensor input) -> Tensor", trunc_kernel, kTruncDerivative);
  define(library, "trunc_grad(Tensor grad) -> Tensor", trunc_grad_kernel, kTruncDerivative);
}

}  // namespace gradops
