// RMS and layer normalisation over the last dims, and their gradients.
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>

#include <limits>
#include <numeric>

#include "core/slice/norm_formulas.h"
#include "ops/block/rows.h"
#include "ops/framework/engines.h"
#include "ops/framework/operators.h"
#include "ops/framework/tensor_views.h"
#include "ops/loss/row_losses.h"

namespace gradops {
namespace {

enum NormSlot : uint8_t {
  kNormInput,
  kNormWeight,
  kNormBias,
  kNormShape,
  kNormEps,
  kNormOffset,
  kNormCentres,
  // The further arguments of the backward operator.
  kNormUpstream,
  kNormWanted
};
constexpr const char* kNormSchema =
    "Tensor input, Tensor? weight, Tensor? bias, SymInt[] normalized_shape, float? eps, float "
    "weight_offset, bool centres";

class Norm {
 public:
  explicit Norm(Values arguments)
      : input(arguments[kNormInput].toTensor()),
        weight(tensor_in(arguments[kNormWeight])),
        bias(tensor_in(arguments[kNormBias])),
        shape(arguments[kNormShape].toSymIntVector()),
        eps(arguments[kNormEps].toOptional<double>().value_or(
            input.scalar_type() == at::kDouble ? std::numeric_limits<double>::epsilon()
                                               : std::numeric_limits<float>::epsilon())),
        offset(arguments[kNormOffset].toDouble()),
        centres(arguments[kNormCentres].toBool()),
        checks(centres ? "layer_norm" : "rms_norm") {}

  void check() const {
    const Argument x{"input", input};
    checks.strided(x);
    checks.floating(x);
    const auto dims = static_cast<int64_t>(shape.size());
    TORCH_CHECK(dims > 0 && dims <= input.dim() &&
                    input.sym_sizes().slice(input.dim() - dims).equals(shape),
                checks.op, ": input has shape ", input.sym_sizes(),
                ", but must end in normalized_shape, ", c10::SymIntArrayRef(shape));
    TORCH_CHECK(centres || !bias.defined(), checks.op, ": only a layer norm has a bias");
    for (const Argument column : {Argument{"weight", weight}, {"bias", bias}}) {
      if (!column.tensor.defined()) continue;
      checks.strided(column);
      checks.floating(column);
      checks.shape(column, shape);
      checks.same_device(column, x);
    }
  }

  // The type in which a kernel reads or writes a number for each column.
  at::ScalarType column_type(const Tensor& parameter) const {
    const bool is_own = parameter.scalar_type() == input.scalar_type();
    return is_own ? input.scalar_type() : accumulation_dtype(input);
  }
  ColumnOperand column(const Tensor& parameter) {
    if (!parameter.defined()) return {};
    const Tensor& usable = held_.emplace_back(parameter.to(column_type(parameter)).contiguous());
    return {input_data(usable), usable.scalar_type() != input.scalar_type()};
  }

  NormView view(const Tensor& result) {
    int64_t width = 1;
    for (const c10::SymInt& size : shape) width *= size.expect_int();
    const Tensor x = held_.emplace_back(contiguous_rows(input, width));
    return {dtype_of(x),
            x.size(0),
            width,
            centres,
            eps,
            offset,
            input_data(x),
            row_pitch(x),
            column(weight),
            column(bias),
            result.defined() ? result.data_ptr() : nullptr};
  }

  const Tensor &input, &weight, &bias;
  const std::vector<c10::SymInt> shape;
  const double eps, offset;
  const bool centres;
  const Checks checks;

 private:
  Tensors held_;
};

Tensors norm_kernel(Values arguments) {
  Norm norm(arguments);
  norm.check();
  const Tensor result = at::empty_symint(norm.input.sym_sizes(), norm.input.options());
  if (has_work(result)) run_on(result.device(), norm.view(result));
  return {result};
}

// `bias` is not read. A gradient that is not wanted is empty.
Tensors norm_gradients_kernel(Values arguments) {
  Norm norm(arguments);
  norm.check();
  const Tensor &input = norm.input, &grad = arguments[kNormUpstream].toTensor();
  norm.checks.strided({"grad", grad});
  norm.checks.like({"grad", grad}, {"input", input});
  const auto wanted = static_cast<uint32_t>(arguments[kNormWanted].toInt());
  Tensors grads;
  for (const Tensor* of : {&input, &norm.weight, &norm.bias}) {
    const bool is_wanted = of->defined() && (wanted & positions(grads.size())) != 0;
    grads.push_back(
        is_wanted ? at::empty_symint(of->sym_sizes(), input.options().dtype(norm.column_type(*of)))
                  : at::empty({0}, input.options()));
  }
  if (input.is_meta()) return grads;
  if (input.numel() == 0) {
    for (const Tensor& each : grads) each.zero_();
    return grads;
  }
  const auto if_wanted = [&](NormSlot slot) {
    return grads[slot].numel() > 0 ? grads[slot] : Tensor();
  };
  NormGradView view{norm.view(if_wanted(kNormInput))};
  const Tensor upstream = contiguous_rows(grad, view.width);
  view.grad = upstream.const_data_ptr();
  view.grad_pitch = row_pitch(upstream);
  view.weight_grad = norm.column(if_wanted(kNormWeight));
  view.bias_grad = norm.column(if_wanted(kNormBias));
  run_on(input.device(), view);
  return grads;
}

// The terms of a norm's derivatives, from differentiable operators and in at least float32.
class ComposedNorm {
 public:
  explicit ComposedNorm(const Norm& norm) : norm_(norm), dims_(norm.shape.size()) {
    std::iota(dims_.begin(), dims_.end(), -static_cast<int64_t>(dims_.size()));
    const Tensor x = centred(wide(norm.input));
    inverse_deviation_ = mean(x.square()).add(norm.eps).rsqrt();
    unit = x * inverse_deviation_;
  }

  Tensor weighted(const Tensor& x) const {
    return norm_.weight.defined() ? x * (norm_.weight.to(x.scalar_type()) + norm_.offset) : x;
  }
  // The Jacobian of `unit` is symmetric, so this serves both gradients and tangents.
  Tensor through_unit(const Tensor& change) const {
    return (centred(change) - unit * mean(change * unit)) * inverse_deviation_;
  }

  Tensor unit;

 private:
  Tensor mean(const Tensor& x) const { return x.mean(dims_, true); }
  Tensor centred(const Tensor& x) const { return norm_.centres ? x - mean(x) : x; }

  const Norm& norm_;
  c10::DimVector dims_;
  Tensor inverse_deviation_;
};

Tensors norm_vjp(const Call& call, const Tensors& grads) {
  const Tensor grad = strided_grad(grads[0]);
  const auto over_rows = [&](const Tensor& terms) {
    return terms.sum_to_size_symint(call[kNormShape].toSymIntVector());
  };
  if (call.needed == positions(kNormBias)) return {{}, {}, over_rows(wide(grad))};
  Stack arguments(call.arguments.begin(), call.arguments.end());
  for (const NormSlot slot : {kNormWeight, kNormBias}) {
    if (arguments[slot].isTensor()) arguments[slot] = call.tensor_or_zeros(slot);
  }
  torch::jit::push(arguments, grad, int64_t{call.needed & positions(0, 1, 2)});
  Tensors results;
  if (is_transformed(arguments)) {
    const Norm norm(arguments);
    const ComposedNorm composed(norm);
    const Tensor exact = wide(grad);
    results = {composed.through_unit(composed.weighted(exact)), over_rows(exact * composed.unit),
               over_rows(exact)};
  } else {
    results = call_boxed("gradops::_norm_grad", arguments);
  }
  for (size_t i = 0; i < results.size(); ++i) {
    if (!call.needs(i) || call[i].isNone()) results[i] = Tensor();
  }
  return results;
}

Tensors norm_jvp(const Call& call, const Tensors& tangents) {
  const Norm norm(call.arguments);
  const ComposedNorm composed(norm);
  Tensor change = composed.weighted(composed.through_unit(wide(tangents[kNormInput])));
  if (norm.weight.defined()) change = change + composed.unit * tangents[kNormWeight];
  return {plus(change, tangents[kNormBias]).to(norm.input.scalar_type())};
}

uint32_t unread_by_norm(Values /*arguments*/, uint32_t wanted) {
  return positions(kNormBias) | (wanted == positions(kNormBias) ? positions(kNormInput) : 0) |
         ((wanted & positions(kNormInput)) == 0 ? positions(kNormWeight) : 0);
}

const Derivative kNormDerivative =
    with(Derivative{"GradopsNormBackward", 3, positions(0, 1, 2), positions(), norm_vjp, norm_jvp},
         &Derivative::unread, unread_by_norm);

}  // namespace

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define(library, c10::str("_norm(", kNormSchema, ") -> Tensor").c_str(),
         Boxed<boxed_kernel<norm_kernel>>{}, kNormDerivative);
  define_without_derivative(
      library,
      c10::str("_norm_grad(", kNormSchema, ", Tensor grad, int wanted) -> (Tensor, Tensor, Tensor)")
          .c_str(),
      Boxed<boxed_kernel<norm_gradients_kernel>>{});
}

}  // namespace gradops
