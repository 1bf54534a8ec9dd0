// The rotary embedding. It is linear in `x`, so its gradient is the same operator's adjoint.
#include "core/block/rotary.h"

#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "ops/framework/checks.h"
#include "ops/framework/engines.h"
#include "ops/framework/operators.h"
#include "ops/framework/tensor_views.h"

namespace gradops {
namespace {

void check_rotary(const Tensor& x, const Tensor& cos, const Tensor& sin) {
  const Checks check("rotary_embedding");
  for (const Argument given : {Argument{"x", x}, {"cos", cos}, {"sin", sin}}) {
    check.strided(given);
    check.floating(given);
    check.same_device(given, {"x", x});
    TORCH_CHECK(given.tensor.dim() > 0, check.op, ": ", given.name,
                " must have a dim of channels, but is 0-D");
  }
  const c10::SymInt turned = cos.sym_size(-1);
  TORCH_CHECK(turned % 2 == 0 && turned <= x.sym_size(-1), check.op, ": cos has ", turned,
              " channels, but must have an even number, and no more than the ", x.sym_size(-1),
              " of x");
  c10::SymDimVector shape(x.sym_sizes());
  shape.back() = turned;
  for (const Argument angles : {Argument{"cos", cos}, {"sin", sin}}) {
    TORCH_CHECK(angles.tensor.sym_size(-1) == turned &&
                    at::is_expandable_to(angles.tensor.sym_sizes(), shape),
                check.op, ": ", angles.name, " has shape ", angles.tensor.sym_sizes(),
                ", but must broadcast to ", c10::SymIntArrayRef(shape), " and have its last size");
  }
}

// `x`, `cos`, `sin` and the result, with the same rows and contiguous channels.
using RotaryOperands = std::array<Tensor, 4>;

// Walks the rows in the order of the result's memory, with neighbouring dims joined where every
// operand allows it. Any dims beyond those of a view take a launch for each index.
void run_rotary(const RotaryOperands& operands, RotaryView view) {
  const Tensor& result = operands.back();
  c10::DimVector dims(result.dim() - 1);
  std::iota(dims.begin(), dims.end(), 0);
  std::stable_sort(dims.begin(), dims.end(),
                   [&](int64_t a, int64_t b) { return result.stride(a) < result.stride(b); });
  const std::array rows{&view.x, &view.cos, &view.sin, &view.result};
  const RotaryView blank = view;
  int slot = RotaryView::kDims;
  for (const int64_t dim : dims) {
    const int64_t size = result.size(dim);
    if (size == 1) continue;
    bool joins = slot < RotaryView::kDims;
    for (size_t i = 0; joins && i < rows.size(); ++i)
      joins = operands[i].stride(dim) == rows[i]->strides[slot] * view.sizes[slot];
    if (!joins && slot == 0) {
      for (int64_t index = 0; index < size; ++index) {
        RotaryOperands parts = operands;
        for (Tensor& part : parts) part = part.select(dim, index);
        run_rotary(parts, blank);
      }
      return;
    }
    if (!joins) {
      --slot;
      for (size_t i = 0; i < rows.size(); ++i) rows[i]->strides[slot] = operands[i].stride(dim);
    }
    view.sizes[slot] *= size;
  }
  for (size_t i = 0; i < rows.size(); ++i) rows[i]->data = input_data(operands[i]);
  run_on(result.device(), view);
}

Tensor rotary_kernel(const Tensor& x, const Tensor& cos, const Tensor& sin, bool interleaved,
                     bool adjoint) {
  check_rotary(x, cos, sin);
  Tensor result = at::empty_like(x);
  if (!has_work(result)) return result;
  if (cos.size(-1) == 0) return result.copy_(x);
  RotaryView view{dtype_of(x)};
  const at::ScalarType own = x.scalar_type();
  const at::ScalarType angle_type =
      cos.scalar_type() == own && sin.scalar_type() == own ? own : accumulation_dtype(x);
  view.has_wide_angles = angle_type != own;
  view.interleaved = interleaved;
  view.adjoint = adjoint;
  view.width = x.size(-1);
  view.turned = cos.size(-1);
  c10::DimVector shape(x.sizes());
  shape.back() = view.turned;
  const auto with_channels = [](const Tensor& t) { return t.stride(-1) == 1 ? t : t.contiguous(); };
  const auto angles = [&](const Tensor& t) {
    return with_channels(t.to(angle_type)).expand(shape);
  };
  const Tensor written =
      result.stride(-1) == 1 ? result : at::empty_like(x, at::MemoryFormat::Contiguous);
  run_rotary({with_channels(x), angles(cos), angles(sin), written}, view);
  return written.is_same(result) ? result : result.copy_(written);
}

const Operator<decltype(rotary_kernel)> kRotary("gradops::_rotary");

// (a, b) → (-b, a), for channels that all form pairs.
Tensor quarter_turn(const Tensor& x, bool interleaved) {
  if (!interleaved) {
    const c10::SymInt half = x.sym_size(-1) / 2;
    return at::cat({-x.narrow_symint(-1, half, half), x.narrow_symint(-1, 0, half)}, -1);
  }
  const auto each_second = [&](int64_t first) { return x.slice(-1, first, std::nullopt, 2); };
  return at::stack({-each_second(1), each_second(0)}, -1).reshape_symint(x.sym_sizes());
}

Tensors rotary_vjp(const Call& call, const Tensors& grads) {
  const Tensor grad = strided_grad(grads[0]);
  const bool interleaved = call[3].toBool(), adjoint = call[4].toBool();
  Tensors results(3);
  if (call.needs(0))
    results[0] = kRotary(grad, call.tensor(1), call.tensor(2), interleaved, !adjoint);
  if (!call.needs(1) && !call.needs(2)) return results;
  const c10::SymInt turned = call.tensor(1).sym_size(-1);
  const Tensor x = wide(call.tensor(0).narrow_symint(-1, 0, turned)),
               upstream = wide(grad.narrow_symint(-1, 0, turned));
  const auto summed = [&](const Tensor& terms, size_t slot) {
    return terms.sum_to_size_symint(call.tensor_or_zeros(slot).sym_sizes());
  };
  if (call.needs(1)) results[1] = summed(x * upstream, 1);
  if (call.needs(2))
    results[2] = summed(
        adjoint ? quarter_turn(upstream, interleaved) * x : quarter_turn(x, interleaved) * upstream,
        2);
  return results;
}

Tensors rotary_jvp(const Call& call, const Tensors& tangents) {
  const Tensor &x = call.tensor(0), &cos = call.tensor(1);
  const bool interleaved = call[3].toBool(), adjoint = call[4].toBool();
  const Tensor by_angles = kRotary(x.narrow_symint(-1, 0, cos.sym_size(-1)), tangents[1],
                                   tangents[2], interleaved, adjoint);
  return {kRotary(tangents[0], cos, call.tensor(2), interleaved, adjoint) +
          at::constant_pad_nd_symint(by_angles, {0, x.sym_size(-1) - cos.sym_size(-1)})};
}

uint32_t unread_by_rotary(Values /*arguments*/, uint32_t wanted) {
  return ((wanted & positions(1, 2)) == 0 ? positions(0) : 0) |
         ((wanted & positions(0)) == 0 ? positions(1, 2) : 0);
}

const Derivative kRotaryDerivative =
    with(Derivative{"GradopsRotaryEmbeddingBackward", 3, positions(0, 1, 2), positions(),
                    rotary_vjp, rotary_jvp},
         &Derivative::unread, unread_by_rotary);

}  // namespace

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define(library,
         "_rotary(Tensor x, Tensor cos, Tensor sin, bool interleaved, bool adjoint) -> Tensor",
         rotary_kernel, kRotaryDerivative);
}

}  // namespace gradops
