// Cross-entropy with class indices as targets, and its gradient.
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/zeros.h>

#include <cmath>

#include "ops/dense/softmax.h"
#include "ops/framework/operators.h"
#include "ops/framework/plain_backward.h"
#include "ops/loss/class_targets.h"
#include "ops/loss/consume.h"
#include "ops/loss/losses.h"
#include "ops/loss/row_losses.h"
#include "ops/loss/token_losses.h"

namespace gradops {
namespace {

using at::Reduction::Mean;
using at::Reduction::None;

ClassTargets checked_targets(const Checks& check, const Tensor& input, const Tensor& target,
                             const OptionalTensor& weight, int64_t ignore_index, double smoothing,
                             const c10::SymInt& classes) {
  ClassTargets targets{target, weight.value_or(Tensor()), ignore_index, classes};
  targets.check(check, {"input", input}, class_dim(input));
  check_smoothing(check, smoothing);
  return targets;
}

FormulaOptions smoothed(double smoothing, const c10::SymInt& classes) {
  FormulaOptions options;
  options.label_share = 1 - smoothing;
  options.class_share = smoothing / static_cast<double>(larger(classes.expect_int(), 1));
  return options;
}

// Returns the loss, the two numbers for each slice that the gradient needs, and the sum of the
// targets' weights, which is empty without a reduction. With `widens` the loss is not rounded to 16
// bits. `inplace_backward` is ignored. Exported programs pass it, but never overwrite their logits.
std::tuple<Tensor, Tensor, Tensor, Tensor> loss_kernel(const Tensor& input, const Tensor& target,
                                                       const OptionalTensor& weight,
                                                       int64_t ignore_index, int64_t reduction,
                                                       double smoothing, bool widens,
                                                       bool /*inplace_backward*/) {
  const Checks check("cross_entropy");
  const int64_t dim = class_dim(input);
  const ClassTargets targets =
      checked_targets(check, input, target, weight, ignore_index, smoothing, count_classes(input));
  const at::TensorOptions options = input.options().dtype(accumulation_dtype(input));
  const auto per_slice = [&] { return at::empty_symint(target.sym_sizes(), options); };
  const bool reduces = reduction != None;
  const Tensor maximum = per_slice(), excess = per_slice();
  const Tensor loss = reduces ? at::empty({}, options) : per_slice();
  const Tensor total = reduces ? at::empty({}, options) : at::empty({0}, options);
  if (has_work(maximum)) {
    // Without classes, the engine still has to see that every target is ignored.
    const Tensor logits =
        input.size(dim) > 0 ? input : at::zeros_symint(per_slice_shape(input, dim), options);
    targets.run(
        check, smoothing > 0 ? Formula::kSmoothedCrossEntropy : Formula::kCrossEntropy,
        smoothed(smoothing, targets.classes),
        {logits, {}, {}, {maximum, excess, reduces ? Tensor() : loss}}, dim, 0,
        reduces ? Summary{loss.data_ptr(), total.data_ptr(), reduction == Mean} : Summary{});
  } else if (has_work(loss)) {
    loss.fill_(reduction == Mean ? NAN : 0);
    total.zero_();
  }
  const bool rounds = !widens && loss.scalar_type() != input.scalar_type();
  return {rounds ? loss.to(input.scalar_type()) : loss, maximum, excess, total};
}

// The arguments of `_cross_entropy_grad`. `grad` is 0-D or has one value for each slice. `maximum`
// and `excess` only save reading `input` twice, so they get no gradient.
struct Gradient {
  Tensor grad, input, target;
  OptionalTensor weight;
  Tensor maximum, excess;
  OptionalTensor divisor;
  int64_t ignore_index;
  double smoothing;

  // `result` may be `input`.
  void write(const Tensor& result, int64_t first_class, const c10::SymInt& classes) const {
    const Checks check("cross_entropy_grad");
    const ClassTargets targets =
        checked_targets(check, input, target, weight, ignore_index, smoothing, classes);
    const c10::SymInt held = input.sym_size(class_dim(input));
    TORCH_CHECK(first_class >= 0 && held + first_class <= classes, check.op,
                ": input has more classes than there are");
    const PerRow each{check, {"input", input}, target.sym_sizes()};
    const SliceTensors tensors{
        input,
        {},
        result,
        {each.saved({"maximum", maximum}), each.saved({"excess", excess}),
         each.upstream({"grad", grad}), each.upstream({"divisor", divisor.value_or(Tensor())})}};
    if (!has_work(result)) return;
    targets.run(check, Formula::kCrossEntropyGrad, smoothed(smoothing, classes), tensors,
                class_dim(input), first_class);
  }

  // This method and those below are differentiable.

  Tensor operator()() const;
  // The gradient for an upstream gradient of 1, not rounded to 16 bits.
  Tensor unit() const {
    Gradient other = *this;
    other.grad = at::ones_like(maximum);
    other.input = wide(input);
    return other();
  }
  Tensor slice_sums(const Tensor& x) const { return x.sum(class_dim(input)); }

  // The loss's Hessian with respect to `input`, which is symmetric, times `change`.
  Tensor curvature(const Tensor& change) const {
    const int64_t dim = class_dim(input);
    const Tensor labels = target.to(at::kLong), ignored = labels == ignore_index;
    Tensor scale = wide(grad).to(maximum.scalar_type());
    if (weight && weight->sym_numel() > 0) {
      const Tensor weights = weight->to(maximum.scalar_type());
      const Tensor own = weights.index_select(0, labels.masked_fill(ignored, 0).flatten());
      scale = scale * (own.reshape_as(labels) * (1 - smoothing) + weights.mean() * smoothing);
    }
    if (divisor) scale = scale / *divisor;
    scale = scale.expand_as(ignored).masked_fill(ignored, 0).unsqueeze(dim);
    const Tensor probabilities =
        dense_softmax(wide(input).masked_fill(ignored.unsqueeze(dim), 0), dim, {});
    return dense_softmax_grad(wide(change), probabilities, dim, {}) * scale;
  }
};

// The result is laid out like `input`, so that the engine transposes nothing.
Tensor gradient_kernel(const Tensor& grad, const Tensor& input, const Tensor& target,
                       const OptionalTensor& weight, const Tensor& maximum, const Tensor& excess,
                       const OptionalTensor& divisor, int64_t ignore_index, double smoothing,
                       int64_t first_class, std::optional<c10::SymInt> classes) {
  Checks("cross_entropy_grad").strided({"input", input});
  Tensor result = at::empty_like(input);
  Gradient{grad, input, target, weight, maximum, excess, divisor, ignore_index, smoothing}.write(
      result, first_class, classes.value_or(count_classes(input)));
  return result;
}

const Operator<decltype(loss_kernel)> kLoss("gradops::_cross_entropy");
const Operator<decltype(gradient_kernel)> kGradient("gradops::_cross_entropy_grad");

Tensor Gradient::operator()() const {
  return kGradient(grad, input, target, weight, maximum, excess, divisor, ignore_index, smoothing,
                   0, std::nullopt);
}

Gradient of_loss(const Call& call, const Tensor& grad) {
  return {grad,
          call.tensor(0),
          call.tensor(1),
          call[2].toOptional<Tensor>(),
          call.outputs[1],
          call.outputs[2],
          call[4].toInt() == Mean ? OptionalTensor(call.outputs[3]) : std::nullopt,
          call[3].toInt(),
          call[5].toDouble()};
}

Tensors loss_vjp(const Call& call, const Tensors& grads) {
  return {of_loss(call, strided_grad(grads[0]))()};
}

Tensors overwriting_vjp(const Call& call, const Tensors& grads) {
  Gradient gradient = of_loss(call, strided_grad(grads[0]));
  if (!PlainBackward({gradient.grad, gradient.input})) return {gradient()};
  const Tensor heir = consume(
      gradient.input,
      "torch_gradops: cross_entropy has written its gradient over these logits. Use them before "
      "the backward pass, or set inplace_backward=False");
  if (!heir.defined()) return {gradient()};
  gradient.input = heir;
  gradient.write(heir, 0, heir.size(class_dim(heir)));
  return {heir};
}

Tensors loss_jvp(const Call& call, const Tensors& tangents) {
  const Gradient gradient = of_loss(call, {});
  const Tensor changes = gradient.slice_sums(gradient.unit() * tangents[0]);
  return {call[4].toInt() == None ? changes : changes.sum()};
}

template <int kWeight>
Tensors refuse_learned_weight(c10::ArrayRef<c10::IValue> arguments) {
  refuse_tracked(Checks("cross_entropy"), {"weight", tensor_in(arguments[kWeight])});
  return {};
}

const Derivative kLossDerivative{"GradopsCrossEntropyBackward",
                                 1,
                                 positions(0, 1, 2),
                                 positions(1, 2, 3),
                                 loss_vjp,
                                 loss_jvp,
                                 refuse_learned_weight<2>,
                                 positions(1, 2, 3)};

const Derivative kOverwritingDerivative = with(kLossDerivative, &Derivative::vjp, overwriting_vjp);

Gradient of_gradient(const Call& call) {
  return {call.tensor_or_zeros(0),      call.tensor(1),  call.tensor(2),
          call[3].toOptional<Tensor>(), call.tensor(4),  call.tensor(5),
          call[6].toOptional<Tensor>(), call[7].toInt(), call[8].toDouble()};
}

// The curvature takes the softmax anew, and so reads neither `maximum` nor `excess`.
uint32_t unread_by_gradient(Values arguments, uint32_t wanted) {
  return wanted == positions(1) ? positions(4, 5) : unread_upstream(arguments, wanted);
}

const Derivative kGradientDerivative{"GradopsCrossEntropyGradBackward",
                                     2,
                                     positions(7) - 1,
                                     positions(),
                                     [](const Call& call, const Tensors& grads) -> Tensors {
                                       const Gradient gradient = of_gradient(call);
                                       const Tensor change = strided_grad(grads[0]);
                                       Tensors results(2);
                                       if (call.needs(0)) {
                                         const Tensor sums =
                                             gradient.slice_sums(gradient.unit() * change);
                                         results[0] = gradient.grad.dim() > 0 ? sums : sums.sum();
                                       }
                                       if (call.needs(1)) results[1] = gradient.curvature(change);
                                       return results;
                                     },
                                     [](const Call& call, const Tensors& tangents) -> Tensors {
                                       const Gradient gradient = of_gradient(call);
                                       Gradient linear = gradient;
                                       linear.grad = tangents[0];
                                       linear.input = wide(linear.input);
                                       return {linear() + gradient.curvature(tangents[1])};
                                     },
                                     refuse_learned_weight<3>,
                                     positions(),
                                     unread_by_gradient};

}  // namespace

Tensor cross_entropy_grad(const Tensor& grad, const Tensor& input, const Tensor& target,
                          const OptionalTensor& weight, int64_t ignore_index,
                          std::string_view reduction, double smoothing, double logit_scale,
                          std::optional<double> softcap, double z_loss) {
  if (logit_scale != 1 || softcap || z_loss != 0) {
    return scaled_cross_entropy_grad(grad, input, target, weight, ignore_index, reduction,
                                     smoothing, logit_scale, softcap, z_loss);
  }
  const Checks check("cross_entropy_grad");
  const int64_t reduces = reduction_named(check, reduction);
  checked_targets(check, input, target, weight, ignore_index, smoothing, count_classes(input));
  check.strided({"grad", grad});
  check.shape({"grad", grad}, reduces == None ? target.sym_sizes() : c10::SymIntArrayRef());
  const auto [loss, maximum, excess, total] =
      kLoss(input.detach(), target, weight, ignore_index, at::Reduction::Sum, 0, true, false);
  const OptionalTensor divisor = reduces == Mean ? OptionalTensor(total) : std::nullopt;
  return Gradient{grad, input, target, weight, maximum, excess, divisor, ignore_index, smoothing}();
}

Tensor cross_entropy(const Tensor& input, const Tensor& target, const OptionalTensor& weight,
                     int64_t ignore_index, int64_t reduction, double label_smoothing) {
  return std::get<0>(
      kLoss(input, target, weight, ignore_index, reduction, label_smoothing, false, false));
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  const char* const arguments =
      "(Tensor input, Tensor target, Tensor? weight, int ignore_index, int reduction, float "
      "label_smoothing, bool widens, bool inplace_backward) -> (Tensor, Tensor, Tensor, Tensor)";
  define(library, c10::str("_cross_entropy", arguments).c_str(), loss_kernel, kLossDerivative);
  define(library, c10::str("_overwriting_cross_entropy", arguments).c_str(), loss_kernel,
         kOverwritingDerivative);
  define(library,
         "_cross_entropy_grad(Tensor grad, Tensor input, Tensor target, Tensor? weight, Tensor "
         "maximum, Tensor excess, Tensor? divisor, int ignore_index, float label_smoothing, int "
         "first_class, SymInt? classes) -> Tensor",
         gradient_kernel, kGradientDerivative);
  define_composite(
      library,
      "cross_entropy_grad(Tensor grad, Tensor input, Tensor target, Tensor? "
      "weight=None, *, int ignore_index=-100, str reduction=\"mean\", float "
      "label_smoothing=0., float logit_scale=1., float? softcap=None, float z_loss=0.) -> Tensor",
      cross_entropy_grad);
}

}  // namespace gradops
