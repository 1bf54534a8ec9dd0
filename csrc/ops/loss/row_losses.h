// What the operators of all losses share. Each reduces a row of logits to a few numbers.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "ops/framework/checks.h"
#include "ops/framework/derivative.h"

namespace gradops {

using torch::jit::Stack;

// Makes and checks the operands that have a number for each row.
struct PerRow {
  const Checks& check;
  Argument logits;
  c10::SymIntArrayRef shape;

  // These three return tensors in the accumulation type. An undefined tensor stays undefined.
  Tensors allocate(size_t count) const;
  Tensor saved(Argument given) const;
  Tensor upstream(Argument given) const;  // may also be 0-D
};

void check_positive(const Checks& check, const char* name, double value);
void refuse_tracked(const Checks& check, Argument constant);

// Whether autograd or vmap follows any of `values`. A gradient must then be composed of
// differentiable operators, and so its fused operator needs no rules of its own.
bool is_transformed(Values values);

// The tangents of a loss's first `count` outputs. `gradient` takes their upstream gradients, of
// which it is given one at a time, and `change` is the tangent of the logits.
Tensors row_tangents(const Call& call, size_t count, const Tensor& change,
                     c10::function_ref<Tensor(const Tensors& grads)> gradient);

// Calls an operator through the dispatcher. An undefined tensor stands for None.
Tensors call_boxed(const char* name, Stack arguments);

// A kernel that takes all its arguments as values.
template <Tensors (*kKernel)(Values)>
void boxed_kernel(const c10::OperatorHandle& op, Stack* stack) {
  const size_t count = op.schema().arguments().size();
  const WithoutAutocast exact_dtypes;
  Tensors results = kKernel(torch::jit::last(*stack, count));
  torch::jit::drop(*stack, count);
  std::move(results.begin(), results.end(), std::back_inserter(*stack));
}

}  // namespace gradops
