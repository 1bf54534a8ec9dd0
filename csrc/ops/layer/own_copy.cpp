// A copy for a backward pass to read. A compiler would drop a `clone`, and save the caller's
// tensor.
#include "ops/framework/operators.h"

namespace gradops {
namespace {

Tensor own_copy_kernel(const Tensor& x) { return x.clone(); }

const Derivative kOwnCopyDerivative{
    "GradopsOwnCopyBackward",
    1,
    positions(),
    positions(),
    [](const Call&, const Tensors& grads) -> Tensors { return {strided_grad(grads[0])}; },
    [](const Call&, const Tensors& tangents) -> Tensors { return {tangents[0].clone()}; }};

}  // namespace

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define(library, "_own_copy(Tensor x) -> Tensor", own_copy_kernel, kOwnCopyDerivative);
}

}  // namespace gradops
