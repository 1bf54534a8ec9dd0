// L2 normalisation and its gradient.
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty_like.h>

#include <cmath>

#include "ops/dense/slices.h"
#include "ops/framework/checks.h"
#include "ops/framework/operators.h"

namespace gradops {
namespace {

// Returns x / norm and the norm. If `adds_eps`, the norm is sqrt(sum(x²) + eps); otherwise it is
// ‖x‖, and the division is by max(‖x‖, eps).
std::tuple<Tensor, Tensor> normalize_kernel(const Tensor& x, int64_t dim, double eps,
                                            bool adds_eps) {
  const Checks check(adds_eps ? "l2_normalize" : "normalize");
  check.strided({"input", x});
  check.floating({"input", x});
  dim = check.dim(dim, {"input", x});
  TORCH_CHECK(!adds_eps || eps >= 0, check.op, ": eps must not be negative, but is ", eps);
  const FormulaOptions options{adds_eps ? std::sqrt(eps) : std::fmax(eps, 0), adds_eps};

  Tensor result = at::empty_like(x);
  Tensor norm = allocate_slice_output(x, result, dim);
  if (!has_work(result) && has_work(norm)) norm.fill_(adds_eps ? options.min_norm : 0);
  run_slices(Formula::kNormalize, options, {x, {}, result, {norm}}, dim);
  return {result, norm};
}

Tensor norm_grad_kernel(const Tensor& grad, const Tensor& x, const Tensor& norm, int64_t dim,
                        double min_norm) {
  const Checks check("norm_grad");
  for (const Argument argument : {Argument{"x", x}, {"grad", grad}, {"norm", norm}})
    check.strided(argument);
  check.floating({"x", x});
  check.like({"grad", grad}, {"x", x});
  dim = check.dim(dim, {"x", x});
  check.shape({"norm", norm}, per_slice_shape(x, dim));
  check.same_device({"norm", norm}, {"x", x});
  const at::ScalarType wide_type = accumulation_dtype(x);
  TORCH_CHECK(norm.scalar_type() == x.scalar_type() || norm.scalar_type() == wide_type, check.op,
              ": norm is ", norm.scalar_type(), ", but must be ", x.scalar_type(),
              " like x, or the accumulation type ", wide_type);

  // Laid out like `grad`, as stock PyTorch's is.
  Tensor result = at::empty_like(grad);
  run_slices(Formula::kNormGrad, {min_norm}, {grad, x, result, {norm}}, dim);
  return result;
}

const Operator<decltype(norm_grad_kernel)> kNormGrad("gradops::norm_grad");

// The terms of the derivatives of x / norm. A norm that is 0 or below `min_norm` counts as a
// constant; there `inverse` and `unit` are 0.
struct Direction {
  int64_t dim;
  Tensor inverse, unit;

  Direction(const Tensor& x, const Tensor& norm, int64_t dim, double min_norm) : dim(dim) {
    const Tensor length = wide(norm), constant = (length < min_norm).logical_or(length == 0);
    inverse = length.masked_fill(constant, 1).reciprocal().masked_fill(constant, 0);
    unit = wide(x) * inverse;
  }

  Tensor dot(const Tensor& a, const Tensor& b) const { return (wide(a) * wide(b)).sum(dim, true); }
  Tensor along(const Tensor& a) const { return dot(a, unit); }
  Tensor over_norm_squared(const Tensor& a) const { return a * inverse * inverse; }
  // The derivative of norm_grad's result with respect to the norm.
  Tensor by_norm(const Tensor& grad) const {
    return over_norm_squared(unit * along(grad) * 3 - grad);
  }
};

double min_norm_of_forward(const Call& call) { return call[3].toBool() ? 0 : call[2].toDouble(); }

const Derivative kNormalizeDerivative{
    "GradopsNormalizeBackward",
    1,
    positions(0),
    positions(1),
    [](const Call& call, const Tensors& grads) -> Tensors {
      const Tensor &x = call.tensor(0), &norm = call.outputs[1];
      const int64_t dim = call[1].toInt();
      Tensor result;
      if (grads[0].defined()) {
        const Tensor grad = strided_grad(grads[0]);
        result = kNormGrad(grad, x, norm, dim, min_norm_of_forward(call));
      }
      if (grads[1].defined()) result = plus(result, Direction(x, norm, dim, 0).unit * grads[1]);
      return {result};
    },
    [](const Call& call, const Tensors& tangents) -> Tensors {
      const Tensor &x = call.tensor(0), &norm = call.outputs[1];
      const int64_t dim = call[1].toInt();
      return {kNormGrad(tangents[0].to(x.scalar_type()), x, norm, dim, min_norm_of_forward(call)),
              Direction(x, norm, dim, 0).along(tangents[0])};
    }};

Direction norm_of_gradient(const Call& call) {
  return {call.tensor(1), call.tensor(2), call[3].toInt(), call[4].toDouble()};
}

// norm_grad is linear and symmetric in `grad`.
Tensor with_other_grad(const Call& call, const Tensor& grad) {
  return kNormGrad(grad.to(call.tensor(1).scalar_type()), call.tensor(1), call.tensor(2),
                   call[3].toInt(), call[4].toDouble());
}

const Derivative kNormGradDerivative{
    "GradopsNormGradBackward",
    3,
    positions(0, 1, 2),
    positions(),
    [](const Call& call, const Tensors& grads) -> Tensors {
      const Tensor &grad = call.tensor(0), &u = grads[0];
      const Direction d = norm_of_gradient(call);
      return {
          call.needs(0) ? with_other_grad(call, u) : Tensor(),
          call.needs(1) ? -d.over_norm_squared(u * d.along(grad) + grad * d.along(u)) : Tensor(),
          call.needs(2) ? d.dot(u, d.by_norm(grad)) : Tensor()};
    },
    [](const Call& call, const Tensors& tangents) -> Tensors {
      const Tensor &grad = call.tensor(0), &t = tangents[1];
      const Direction d = norm_of_gradient(call);
      return {with_other_grad(call, tangents[0]) -
              d.over_norm_squared(t * d.along(grad) + d.unit * d.dot(t, grad)) +
              d.by_norm(grad) * tangents[2]};
    },
    nullptr,
    positions(),
    unread_upstream};

}  // namespace

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define(library,
         "_normalize(Tensor input, int dim, float eps, bool adds_eps=False) -> (Tensor, Tensor)",
         normalize_kernel, kNormalizeDerivative);
  define(
      library,
      "norm_grad(Tensor grad, Tensor x, Tensor norm, int dim=-1, *, float min_norm=0.) -> Tensor",
      norm_grad_kernel, kNormGradDerivative);
}

}  // namespace gradops
