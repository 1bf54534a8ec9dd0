// Stands in for torch.sparse.mm, and for `@` and `matmul` of our operators' sparse results.
//
// `@` and `matmul` end in aten::mm or aten::mv, whose autograd kernels record a dense gradient of
// rows × columns. Sparse and strided tensors share their autograd keys, and the sparse keys are
// dispatched too late to prevent that.
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_sparse_mm_native.h>
#include <ATen/ops/mm_ops.h>
#include <ATen/ops/mv_ops.h>
#include <ATen/ops/sparse_sampled_addmm.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/function.h>

#include "ops/framework/operators.h"
#include "ops/framework/running_pass.h"
#include "ops/patch/routes.h"
#include "ops/sparse/sparse_gradient.h"
#include "ops/sparse/sparse_mv.h"

namespace gradops {
namespace {

using Key = c10::DispatchKey;
using Product = Operator<Tensor(const Tensor&, const Tensor&)>;

const Product kProduct("gradops::_mm"), kVectorProduct("gradops::_mv"),
    kSparseMmStandIn("gradops::_sparse_mm_stand_in"), kMmStandIn("gradops::_mm_stand_in"),
    kMvStandIn("gradops::_mv_stand_in");

Tensor product_kernel(const Tensor& mat, const Tensor& other) {
  return (other.dim() == 1 ? kVectorProduct : kProduct)(mat, other);
}

// Under autocast, the gradient and the dense operand may have another dtype than `mat`.
Tensors product_vjp(const Call& call, const Tensors& grads) {
  const Tensor& mat = call.tensor(0);
  const at::ScalarType type = mat.scalar_type();
  return sparse_mv_grad(Checks("mm_grad"), strided_grad(grads[0]).to(type), mat,
                        call.needs(0) ? call.tensor(1).to(type) : Tensor(),
                        {call.needs(0), call.needs(1)});
}

// PyTorch has few sparse products in 16 bits, and no gradient for CSC.
bool stock_has_product(const Tensor& mat) {
  return !c10::isReducedFloatingType(mat.scalar_type()) &&
         !(mat.layout() == at::kSparseCsc && mat.requires_grad());
}

// Whether the backward pass must take PyTorch's steps. A checkpoint may contain a backward pass
// that records a graph. If the patch begins or ends before the recomputation, PyTorch's node and
// ours must save the same tensors in that graph.
bool follows_stock(const Call& call, const Tensor& grad) {
  const Tensor& mat = call.tensor(0);
  return c10::GradMode::is_enabled() && has_saved_tensor_hooks() && stock_has_product(mat) &&
         grad.scalar_type() == mat.scalar_type();
}

Tensor stock_grad_of_other(const Call& call, const Tensor& grad) {
  if (!call.needs(1)) return {};
  const Tensor transposed = call.tensor(0).t().conj();
  return grad.dim() == 1 ? transposed.mv(grad) : transposed.mm(grad);
}

Tensors sparse_mm_vjp(const Call& call, const Tensors& grads) {
  const Tensor grad = strided_grad(grads[0]), &mat = call.tensor(0);
  if (!follows_stock(call, grad)) return product_vjp(call, grads);
  Tensor of_mat;
  if (call.needs(0) && mat.is_sparse()) {
    const Tensor entries = mat.coalesce();
    of_mat = grad.mm(call.tensor(1).mH()).sparse_mask(entries);
  } else if (call.needs(0)) {
    of_mat = at::sparse_sampled_addmm(at::zeros_like(mat), grad, call.tensor(1).mH());
  }
  return {of_mat, stock_grad_of_other(call, grad)};
}

// For `@`, PyTorch's gradient of the sparse matrix is dense. A hook or caller that sees the
// gradient must get the dense one.
Tensors matmul_vjp(const Call& call, const Tensors& grads) {
  const Tensor grad = strided_grad(grads[0]), &other = call.tensor(1);
  const auto of_mat = [&]() -> Tensor {
    if (!call.needs(0)) return {};
    return grad.dim() == 1 ? grad.outer(other.conj()) : grad.mm(other.mH());
  };
  if (follows_stock(call, grad)) {
    if (grad.dim() == 1) return {of_mat(), stock_grad_of_other(call, grad)};
    const Tensor of_other = stock_grad_of_other(call, grad);
    return {of_mat(), of_other};
  }
  if (!call.needs(0) || !gradient_is_seen()) return product_vjp(call, grads);
  Call of_other = call;
  of_other.needed &= positions(1);
  return {of_mat(), product_vjp(of_other, grads)[1]};
}

// Each stand-in saves the very tensors that PyTorch's operator does, in the same order.
Derivative product_derivative(uint32_t (*unread)(Values, uint32_t), bool last_first) noexcept {
  Derivative derivative =
      with_sparse_arguments({"GradopsMmBackward", 2, positions(0, 1), positions(), sparse_mm_vjp});
  derivative.unread = unread;
  derivative.saves_last_first = last_first;
  return derivative;
}

const Derivative kSparseMmDerivative = product_derivative(
    [](Values arguments, uint32_t wanted) {
      return unread_factors(arguments, wanted) & positions(1);
    },
    false);
const Derivative kMmDerivative =
    with(product_derivative(unread_factors, true), &Derivative::vjp, matmul_vjp);
const Derivative kMvStandInDerivative = with(kMmDerivative, &Derivative::saves_last_first, false);

// A trace always gets PyTorch's product. Other dispatch modes get it if it exists for `mat`.
bool must_stay_stock(const Tensor& mat) {
  return stock_has_product(mat) ? is_watched() : is_traced();
}

// Whether one of our operators made `mat`. Our nodes read a gradient only at the stored entries, so
// a sparse gradient in place of PyTorch's dense one changes no result.
bool is_ours(const Tensor& mat, const Tensor& other, int64_t other_dims) {
  const torch::autograd::Node* maker = mat.grad_fn().get();
  // Looks past the cast that autocast has put after our operator.
  if (maker != nullptr && maker->name() == "ToCopyBackward0")
    maker = maker->next_edge(0).function.get();
  return derivative_of(maker) != nullptr && is_plain_sparse(mat) && is_plain_strided(other) &&
         !must_stay_stock(mat) && mat.dim() == 2 && mat.dense_dim() == 0 &&
         other.dim() == other_dims && mat.scalar_type() == other.scalar_type();
}

template <class Stock, int64_t kOtherDims>
Tensor product_route(c10::DispatchKeySet keys, const Tensor& mat, const Tensor& other) {
  if (C10_UNLIKELY(keys.has(Key::Sparse) || keys.has(Key::SparseCsr)) &&
      is_ours(mat, other, kOtherDims)) {
    return (kOtherDims == 2 ? kMmStandIn : kMvStandIn)(mat, other);
  }
  return stock_autograd<Stock>(keys, mat, other);
}

bool is_matrix_of_numbers(const Tensor& tensor) {
  const at::ScalarType type = tensor.scalar_type();
  return tensor.dim() == 2 &&
         (is_float(type) || type == at::kComplexFloat || type == at::kComplexDouble);
}

// For a CSR or CSC matrix that needs no gradient, PyTorch's product is as fast and takes no scratch
// memory. A checkpoint leaves COO to PyTorch too: it may contain a backward pass, in which our
// product would save other tensors.
bool leaves_constant_to_stock(const Tensor& mat) {
  const bool is_narrow = c10::isReducedFloatingType(mat.scalar_type()) ||
                         at::autocast::is_autocast_enabled(mat.device().type());
  const bool stock_has_it = !is_narrow || (mat.is_cuda() && mat.layout() == at::kSparseCsr);
  return stock_has_it && !is_tracked(mat) && (!mat.is_sparse() || has_saved_tensor_hooks());
}

Tensor sparse_mm_route(const Tensor& mat, const Tensor& other) {
  if (is_plain_sparse(mat) && is_plain_strided(other) && is_matrix_of_numbers(mat) &&
      is_matrix_of_numbers(other) && !must_stay_stock(mat) && !leaves_constant_to_stock(mat) &&
      mat.dense_dim() == 0) {
    return kSparseMmStandIn(mat, other);
  }
  return at::native::_sparse_mm(mat, other);
}

}  // namespace

void route_products(torch::Library& autograd) {
  autograd.impl("mm", TORCH_FN((product_route<at::_ops::mm, 2>)));
  autograd.impl("mv", TORCH_FN((product_route<at::_ops::mv, 1>)));
}

void route_sparse_mm(torch::Library& composite) {
  composite.impl("_sparse_mm", TORCH_FN(sparse_mm_route));
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define(library, "_sparse_mm_stand_in(Tensor mat, Tensor other) -> Tensor", product_kernel,
         kSparseMmDerivative);
  define(library, "_mm_stand_in(Tensor mat, Tensor other) -> Tensor", product_kernel,
         kMmDerivative);
  define(library, "_mv_stand_in(Tensor mat, Tensor other) -> Tensor", product_kernel,
         kMvStandInDerivative);
}

}  // namespace gradops
