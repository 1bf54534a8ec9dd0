#include "ops/dense/softmax.h"

#include <ATen/ops/_softmax.h>
#include <ATen/ops/empty.h>

#include "ops/dense/slices.h"
#include "ops/framework/checks.h"
#include "ops/framework/engines.h"
#include "ops/sparse/sparse_softmax.h"

namespace gradops {
namespace {

// Whether the engine converts between the two types as it goes.
bool converts(const Tensor& on, at::ScalarType narrow, at::ScalarType wide) {
  return (narrow == at::kHalf || narrow == at::kBFloat16) && wide == at::kFloat &&
         mixes_dtypes(on.device());
}

// Contiguous, as stock PyTorch's is.
Tensor allocate(const Tensor& like, at::ScalarType dtype) {
  return at::empty_symint(like.sym_sizes(), like.options().dtype(dtype));
}

// On the CPU the cost is exp. ATen keeps its values between the passes; the engine computes it
// twice. But ATen keeps one running sum in each lane, which loses the small terms of a long row.
bool aten_is_faster(const Tensor& input, int64_t dim, SoftmaxKind kind) {
  constexpr int64_t kShortRow = 32, kLongRow = 8192;
  return input.is_cpu() && !kind.safe && !kind.log && input.dim() == dim + 1 &&
         input.is_contiguous() && input.size(dim) > kShortRow && input.size(dim) <= kLongRow;
}

Tensor softmax_kernel(const Tensor& given, int64_t dim, bool log, bool safe, OptionalDtype dtype) {
  const SoftmaxKind kind{log, safe};
  const Checks check(kind.name());
  check.strided({"input", given});
  dim = check.dim(dim, {"input", given});
  const at::ScalarType result_type = dtype.value_or(given.scalar_type());
  const bool as_given =
      given.scalar_type() == result_type || converts(given, given.scalar_type(), result_type);
  const Tensor input = as_given ? given : given.to(result_type);
  check.floating({"input", input});
  if (aten_is_faster(input, dim, kind)) return at::_softmax(input, dim, false);
  Tensor result = allocate(input, result_type);
  run_slices(kind.forward(), kind.options(), {input, {}, result, {}}, dim);
  return result;
}

Tensor gradient_kernel(const Tensor& grad, const Tensor& out, int64_t dim, SoftmaxKind kind,
                       OptionalDtype dtype) {
  const Checks check(kind.log ? "log_softmax_grad" : "softmax_grad");
  check.strided({"out", out});
  check.strided({"grad", grad});
  check.floating({"out", out});
  check.like({"grad", grad}, {"out", out});
  dim = check.dim(dim, {"out", out});
  const at::ScalarType result_type = dtype.value_or(out.scalar_type());
  TORCH_CHECK(c10::isFloatingType(result_type), check.op,
              ": dtype must be a floating type, but is ", result_type);
  Tensor result = allocate(
      out, converts(out, result_type, out.scalar_type()) ? result_type : out.scalar_type());
  run_slices(kind.backward(), kind.options(), {grad, out, result, {}}, dim);
  return result.scalar_type() == result_type ? result : result.to(result_type);
}

Tensor softmax_grad_kernel(const Tensor& grad, const Tensor& out, int64_t dim,
                           OptionalDtype dtype) {
  return gradient_kernel(grad, out, dim, {}, dtype);
}

Tensor log_softmax_grad_kernel(const Tensor& grad, const Tensor& out, int64_t dim,
                               OptionalDtype dtype, bool safe) {
  if (out.layout() == at::kStrided) return gradient_kernel(grad, out, dim, {true, safe}, dtype);
  return sparse_softmax_grad("log_softmax_grad", grad, out, dim, {true, safe}, dtype);
}

const Operator<decltype(softmax_kernel)> kSoftmax("gradops::_softmax");
const Operator<decltype(softmax_grad_kernel)> kSoftmaxGrad("gradops::softmax_grad");
const Operator<decltype(log_softmax_grad_kernel)> kLogSoftmaxGrad("gradops::log_softmax_grad");

struct Slices {
  int64_t dim;
  SoftmaxKind kind;

  Tensor sum(const Tensor& x) const { return x.sum(dim, true); }
  Tensor gradient(const Tensor& grad, const Tensor& out) const {
    return dense_softmax_grad(grad, out, dim, kind);
  }
  SoftmaxDerivatives<Slices> at(const Tensor& out) const { return {*this, kind, out}; }
};

Slices of_forward(const Call& call) {
  return {call[1].toInt(), {call[2].toBool(), call[3].toBool()}};
}

const Derivative kSoftmaxDerivative{
    "GradopsSoftmaxBackward",
    1,
    positions(),
    positions(0),
    [](const Call& call, const Tensors& grads) -> Tensors {
      const Slices slices = of_forward(call);
      const Tensor grad = strided_grad(grads[0]);
      // `first_dtype` is complex if the forward pass cast a complex input to a real dtype.
      const at::ScalarType dtype = c10::toRealValueType(call.first_dtype);
      return {dense_softmax_grad(grad, call.outputs[0], slices.dim, slices.kind, dtype)};
    },
    [](const Call& call, const Tensors& tangents) -> Tensors {
      return {of_forward(call).at(call.outputs[0]).push_forward(tangents[0])};
    }};

template <bool kLog>
SoftmaxDerivatives<Slices> of_gradient(const Call& call) {
  return Slices{call[2].toInt(), {kLog, kLog && call[4].toBool()}}.at(call.tensor(1));
}

Tensors sparse_log_softmax_grad(c10::ArrayRef<c10::IValue> arguments) {
  const Tensor& out = arguments[1].toTensor();
  if (out.layout() == at::kStrided) return {};
  return {log_softmax_grad_kernel(arguments[0].toTensor(), out, arguments[2].toInt(),
                                  arguments[3].toOptional<at::ScalarType>(),
                                  arguments[4].toBool())};
}

template <bool kLog>
const Derivative kGradientDerivative{
    kLog ? "GradopsLogSoftmaxGradBackward" : "GradopsSoftmaxGradBackward",
    2,
    positions(0, 1),
    positions(),
    [](const Call& call, const Tensors& grads) {
      return of_gradient<kLog>(call).gradient_vjp(call, grads[0]);
    },
    [](const Call& call, const Tensors& tangents) -> Tensors {
      return {of_gradient<kLog>(call).gradient_jvp(call, tangents)};
    },
    kLog ? sparse_log_softmax_grad : nullptr,
    positions(),
    unread_upstream};

}  // namespace

Tensor dense_softmax(const Tensor& input, int64_t dim, SoftmaxKind kind) {
  return kSoftmax(input, dim, kind.log, kind.safe, std::nullopt);
}

Tensor dense_softmax_grad(const Tensor& grad, const Tensor& out, int64_t dim, SoftmaxKind kind,
                          OptionalDtype dtype) {
  return kind.log ? kLogSoftmaxGrad(grad, out, dim, dtype, kind.safe)
                  : kSoftmaxGrad(grad, out, dim, dtype);
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define(library,
         "_softmax(Tensor input, int dim, bool log=False, bool safe=False, ScalarType? dtype=None) "
         "-> Tensor",
         softmax_kernel, kSoftmaxDerivative);
  define(library,
         "softmax_grad(Tensor grad, Tensor out, int dim=-1, *, ScalarType? dtype=None) -> Tensor",
         softmax_grad_kernel, kGradientDerivative<false>);
  define(library,
         "log_softmax_grad(Tensor grad, Tensor out, int dim=-1, *, ScalarType? dtype=None, bool "
         "safe=False) -> Tensor",
         log_softmax_grad_kernel, kGradientDerivative<true>);
}

}  // namespace gradops
