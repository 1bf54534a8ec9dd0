// activation(gate) * up, which saves only its inputs.
#include "core/block/gate.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/rsub.h>

#include "ops/block/rows.h"
#include "ops/framework/engines.h"
#include "ops/framework/operators.h"
#include "ops/framework/tensor_views.h"
#include "ops/loss/row_losses.h"

namespace gradops {
namespace {

// With an `upstream` gradient, returns the gradients of `gate` and `up` instead of the product.
Tensors run_gate(const Tensor& gate, const Tensor& up, int64_t activation,
                 const Tensor* upstream = nullptr) {
  const Checks check("gated_activation");
  TORCH_CHECK_VALUE(activation >= 0 && activation <= static_cast<int64_t>(Activation::kGeluTanh),
                    "torch_gradops has no activation ", activation);
  check.strided({"gate", gate});
  check.floating({"gate", gate});
  Tensors inputs{gate}, results;
  const auto take = [&](Argument given) {
    check.strided(given);
    check.like(given, {"gate", gate});
    inputs.push_back(given.tensor);
    results.push_back(at::empty_symint(gate.sym_sizes(), gate.options()));
  };
  take({"up", up});
  if (upstream != nullptr) take({"grad", *upstream});
  if (!has_work(results[0])) return results;
  bool is_contiguous = true;
  for (const Tensor& input : inputs) is_contiguous &= input.is_contiguous();
  // If `gate` and `up` are the halves of one projection, their rows have gaps between them.
  const int64_t width = is_contiguous ? gate.numel() : gate.size(-1);
  const auto rows_of = [&](size_t i) -> GateView::Input {
    if (i >= inputs.size()) return {};
    inputs[i] = contiguous_rows(inputs[i], width);
    return {inputs[i].const_data_ptr(), row_pitch(inputs[i])};
  };
  run_on(gate.device(), GateView{dtype_of(gate), static_cast<Activation>(activation),
                                 gate.numel() / width, width, rows_of(0), rows_of(1), rows_of(2),
                                 results[0].data_ptr(), results.back().data_ptr()});
  return results;
}

Tensor gate_kernel(const Tensor& gate, const Tensor& up, int64_t activation) {
  return run_gate(gate, up, activation)[0];
}

std::tuple<Tensor, Tensor> gate_grad_kernel(const Tensor& gate, const Tensor& up,
                                            int64_t activation, const Tensor& grad) {
  const Tensors results = run_gate(gate, up, activation, &grad);
  return {results[0], results[1]};
}

const Operator<decltype(gate_kernel)> kGate("gradops::_gate");
const Operator<decltype(gate_grad_kernel)> kGateGrad("gradops::_gate_grad");

// The result's derivative by the gate, from differentiable operators. See `Activated`.
Tensor composed_slope(const Call& call) {
  constexpr double kLinear = 1.59576912160573071176, kCubic = kLinear * 0.044715;
  const Tensor x = wide(call.tensor(0));
  const auto activation = static_cast<Activation>(call[2].toInt());
  Tensor share, rise;
  if (activation == Activation::kGelu) {
    share = (x * -M_SQRT1_2).erfc() / 2;
    rise = (x.square() / -2).exp() * (M_2_SQRTPI * M_SQRT1_2 / 2);
  } else {
    const bool is_cubic = activation == Activation::kGeluTanh;
    share = (is_cubic ? (x.square() * kCubic + kLinear) * x : x).sigmoid();
    rise = share * at::rsub(share, 1);
    if (is_cubic) rise = rise * (x.square() * (3 * kCubic) + kLinear);
  }
  return (share + x * rise) * call.tensor(1);
}

Tensors gate_vjp(const Call& call, const Tensors& grads) {
  const Tensor grad = strided_grad(grads[0]), &gate = call.tensor(0);
  const int64_t activation = call[2].toInt();
  if (call.needs(0) && !is_transformed({grad, gate, call[1]})) {
    const auto [of_gate, of_up] = kGateGrad(gate, call.tensor(1), activation, grad);
    return {of_gate, of_up};
  }
  return {call.needs(0) ? composed_slope(call) * grad : Tensor(),
          call.needs(1) ? kGate(gate, grad, activation) : Tensor()};
}

Tensors gate_jvp(const Call& call, const Tensors& tangents) {
  const Tensor& gate = call.tensor(0);
  const Tensor by_up = kGate(gate, tangents[1].to(gate.scalar_type()), call[2].toInt());
  return {(composed_slope(call) * tangents[0] + by_up).to(gate.scalar_type())};
}

const Derivative kGateDerivative =
    with(Derivative{"GradopsGatedActivationBackward", 2, positions(0, 1), positions(), gate_vjp,
                    gate_jvp},
         &Derivative::unread,
         [](Values, uint32_t wanted) { return wanted == positions(1) ? positions(1) : 0; });

}  // namespace

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define(library, "_gate(Tensor gate, Tensor up, int activation) -> Tensor", gate_kernel,
         kGateDerivative);
  define_without_derivative(
      library,
      "_gate_grad(Tensor gate, Tensor up, int activation, Tensor grad) -> (Tensor, Tensor)",
      gate_grad_kernel);
}

}  // namespace gradops
