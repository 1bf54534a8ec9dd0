// How an operator states its derivatives.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <torch/library.h>

#include <vector>

namespace gradops {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using OptionalTensor = std::optional<Tensor>;
using Values = c10::ArrayRef<c10::IValue>;

// Undefined for None.
inline const Tensor& tensor_in(const c10::IValue& value) {
  static const Tensor kNone;
  return value.isTensor() ? value.toTensor() : kNone;
}

// The call that is being differentiated. A tensor that was not saved is None.
struct Call {
  c10::SmallVector<c10::IValue, 8> arguments;
  c10::SmallVector<Tensor, 2> outputs;
  at::ScalarType first_dtype{};  // of argument 0, saved or not
  uint32_t needed = ~0U;
  // A bit for each argument that no wanted gradient reads. In `arguments`, a strided one is
  // replaced by an empty tensor of shape [0, ...its shape], and a sparse one by the result of
  // `save_pattern`.
  uint32_t unread = 0;

  const c10::IValue& operator[](size_t i) const { return arguments[i]; }
  const Tensor& tensor(size_t i) const { return arguments[i].toTensor(); }
  // For passing argument i to an operator that requires it but may not read it. An `unread`
  // argument becomes zeros that take no memory.
  Tensor tensor_or_zeros(size_t i) const;
  // Whether anything uses the gradient of argument i.
  bool needs(size_t i) const { return (needed >> i & 1) != 0; }
};

template <class... Position>
constexpr uint32_t positions(Position... position) {
  return (0U | ... | (1U << position));
}

struct Derivative {
  const char* name;  // as grad_fn shows it
  int inputs;        // how many leading arguments are differentiable tensors, or None
  uint32_t saved_arguments, saved_outputs;
  // From the outputs' gradients, of which at least one is defined, to the inputs'.
  Tensors (*vjp)(const Call& call, const Tensors& grads);
  // From the inputs' tangents, defined for every tensor, to the outputs'. Null: there is no forward
  // mode.
  Tensors (*jvp)(const Call& call, const Tensors& tangents) = nullptr;
  // If given, it may compute the call from other differentiable operators and return all the
  // outputs. An empty list lets the operator itself run.
  Tensors (*shortcut)(c10::ArrayRef<c10::IValue> arguments) = nullptr;
  uint32_t constant_outputs = 0;
  // If given, returns the saved arguments that the `wanted` gradients don't read, to drop them.
  uint32_t (*unread)(Values arguments, uint32_t wanted) = nullptr;
  // A bit for each argument to save as a contiguous copy, because the caller may overwrite it.
  uint32_t copied_arguments = 0;
  // Saves in reverse order, to match a stock operator: activation checkpointing tells saved tensors
  // apart by their order alone.
  bool saves_last_first = false;
  // If given, what is saved in place of a sparse argument that is read, and of one that is not.
  Tensor (*save_sparse)(const Tensor& argument) = nullptr;
  Tensor (*save_pattern)(const Tensor& argument) = nullptr;
  // If given, it takes the gradient of a sparse first input, which may be undefined, and returns
  // the gradient to hand to the autograd engine.
  Tensor (*send_sparse)(const Tensor& grad) = nullptr;
  // Whether `vjp` only reads the indices of a sparse gradient, and hands them to nobody.
  bool borrows_indices = false;
};

// The derivative with one of its optional members set.
template <class Member, class Value>
Derivative with(Derivative derivative, Member Derivative::* member, Value value) noexcept {
  derivative.*member = value;
  return derivative;
}

// For `unread`: the gradient of each factor of a product reads only the other factor.
inline uint32_t unread_factors(Values /*arguments*/, uint32_t wanted) {
  return (wanted & positions(1) ? 0 : positions(0)) | (wanted & positions(0) ? 0 : positions(1));
}

// For `unread`: a backward operator is linear in its first argument, the upstream gradient, whose
// own gradient therefore does not read it.
inline uint32_t unread_upstream(Values /*arguments*/, uint32_t wanted) {
  return wanted == positions(0) ? positions(0) : 0;
}

torch::CppFunction autograd_kernel(const Derivative& derivative);

// Whether `value` is a tensor that either mode of autograd follows.
bool is_tracked(const c10::IValue& value);

// Null unless one of our operators made the node.
const Derivative* derivative_of(const torch::autograd::Node* node);

// Makes the new strided tensor `alias` a view of `base`, which `take` can take from it again.
// Autograd then follows a change to either in place, or raises.
Tensor as_view_of(const Tensor& base, Tensor alias, Tensor (*take)(const Tensor& base));

// For a `result` that shares the memory of a leaf. The backward pass will raise if that memory was
// written through `result`.
void forbid_writes_through(const Tensor& result);

// For formulas that call other operators and choose their dtypes themselves.
struct WithoutAutocast {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autocast_dispatch_keyset};
};

// Gives `alias` the version counter of `base`, so that autograd notices a write to either.
Tensor versioned_with(Tensor alias, const Tensor& base);

// a + b, where an undefined tensor is 0.
inline Tensor plus(const Tensor& a, const Tensor& b) {
  return !a.defined() ? b : !b.defined() ? a : a.add(b);
}

// Autograd may hand a strided output a COO gradient, as a sparse embedding does.
inline Tensor strided_grad(const Tensor& grad) {
  return grad.layout() == at::kStrided ? grad : grad.to_dense();
}

// In at least float32, for formulas of several steps.
inline Tensor wide(const Tensor& tensor) {
  return c10::isReducedFloatingType(tensor.scalar_type()) ? tensor.to(at::kFloat) : tensor;
}

}  // namespace gradops
