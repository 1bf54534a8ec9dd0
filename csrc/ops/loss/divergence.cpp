// The divergence of a student's softmax from a teacher's along the last dim, and its gradient.
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty_like.h>

#include <cmath>

#include "ops/dense/slices.h"
#include "ops/dense/softmax.h"
#include "ops/framework/operators.h"
#include "ops/loss/row_losses.h"

namespace gradops {
namespace {

// What `_divergence` returns. The gradient reads all but the first.
enum DivergenceOutput : uint8_t {
  kDivergence,
  kStudentMaximum,
  kStudentLogSum,
  kTeacherMaximum,
  kTeacherLogSum,
  kFromMixture,  // the student's own divergence from the mixture
  kDivergenceOutputs
};

// Both operators begin with these arguments.
struct Distillation {
  Tensor student, teacher;
  double beta, temperature;

  static Distillation in(Values slots) {
    return {slots[0].toTensor(), slots[1].toTensor(), slots[2].toDouble(), slots[3].toDouble()};
  }

  PerRow checked(const Checks& check) const {
    const Argument logits{"student", student};
    check.strided(logits);
    check.floating(logits);
    TORCH_CHECK(student.dim() > 0, check.op, ": student must have a dim of classes, but is 0-D");
    check.strided({"teacher", teacher});
    check.like({"teacher", teacher}, logits);
    TORCH_CHECK_VALUE(beta >= 0 && beta <= 1, check.op, ": beta must be in [0, 1], but is ", beta);
    check_positive(check, "temperature", temperature);
    return {check, logits, student.sym_sizes().slice(0, student.dim() - 1)};
  }

  void run(Formula formula, const SliceTensors& tensors) const {
    FormulaOptions options;
    options.scale = 1 / temperature;
    options.teacher_share = beta;
    run_slices(formula, options, tensors, student.dim() - 1);
  }

  // Differentiable, and not rounded to 16 bits.
  Tensor composed_gradient(const Tensor& grad) const {
    const auto logs_of = [&](const Tensor& logits) {
      return dense_softmax(wide(logits) / temperature, student.dim() - 1, {true});
    };
    const Tensor log_student = logs_of(student), log_teacher = logs_of(teacher);
    const Tensor probabilities = log_student.exp(), upstream = grad.unsqueeze(-1) / temperature;
    if (beta == 0) return upstream * (probabilities - log_teacher.exp());
    const auto where_possible = [absent = probabilities == 0](const Tensor& logs) {
      return logs.masked_fill(absent, 0);
    };
    const Tensor own = where_possible(log_student), other = where_possible(log_teacher);
    // The clamp keeps `other` finite, because the derivatives of `logaddexp` are NaN at -inf.
    const Tensor mixed =
        beta == 1 ? other
                  : (own + std::log1p(-beta)).logaddexp(other.clamp_min(-1e4) + std::log(beta));
    const Tensor terms = probabilities * (own - mixed);
    return upstream * (beta == 1 ? 1 : 1 - beta) * (terms - probabilities * terms.sum(-1, true));
  }

  Tensors divergence() const {
    return call_boxed("gradops::_divergence", {student, teacher, beta, temperature, Tensors()});
  }

  Tensor gradient(const Tensor& grad, at::TensorList outputs) const {
    Stack arguments{student, teacher, beta, temperature};
    arguments.insert(arguments.end(), outputs.begin() + 1, outputs.end());
    arguments.emplace_back(grad);
    if (is_transformed(arguments)) return composed_gradient(grad).to(student.scalar_type());
    return call_boxed("gradops::_divergence_grad", std::move(arguments))[0];
  }
};

// A rank that holds part of each row passes the whole rows' maxima and sums as `normalisers`, and
// gets its part of the two divergences from a mixture.
Tensors divergence_kernel(Values arguments) {
  const Checks check("softmax_divergence");
  const auto call = Distillation::in(arguments);
  const PerRow each = call.checked(check);
  const Tensors out = each.allocate(kDivergenceOutputs),
                normalisers = arguments[4].toTensorVector();
  const Tensor &maximum = out[kStudentMaximum], &log_sum = out[kStudentLogSum],
               &teacher_maximum = out[kTeacherMaximum], &teacher_log_sum = out[kTeacherLogSum];
  const bool mixes = call.beta > 0 && call.beta < 1;
  TORCH_CHECK(normalisers.empty() || (mixes && normalisers.size() == 4), check.op,
              ": only a mixture takes normalisers, and it takes four");
  for (size_t i = 0; i < normalisers.size(); ++i)
    out[kStudentMaximum + i].copy_(each.saved({"a normaliser", normalisers[i]}));
  if (!has_work(maximum)) return out;
  TORCH_CHECK(has_work(call.student), check.op, ": there must be at least one class");
  if (call.beta == 0) {
    call.run(Formula::kKullbackLeibler, {call.teacher,
                                         call.student,
                                         {},
                                         {teacher_maximum, teacher_log_sum, maximum, log_sum,
                                          out[kFromMixture], out[kDivergence]}});
    return out;
  }
  const SliceTensors tensors{
      call.student,
      call.teacher,
      {},
      {maximum, log_sum, teacher_maximum, teacher_log_sum, out[kFromMixture], out[kDivergence]}};
  if (normalisers.empty()) call.run(Formula::kKullbackLeibler, tensors);
  if (mixes) call.run(Formula::kJensenShannon, tensors);
  return out;
}

Tensors divergence_grad_kernel(Values arguments) {
  const Checks check("softmax_divergence_grad");
  const auto call = Distillation::in(arguments);
  const PerRow each = call.checked(check);
  SliceTensors tensors{call.student, call.teacher, at::empty_like(call.student)};
  for (int i = 0; i < kMostPerSlice; ++i)
    tensors.per_slice[i] = each.saved({"a saved sum, or grad", arguments[4 + i].toTensor()});
  call.run(Formula::kDivergenceGrad, tensors);
  return {tensors.result};
}

constexpr uint32_t kDivergenceConstants =
    positions(kDivergenceOutputs) - positions(kStudentMaximum);

const Derivative kDivergenceDerivative{
    "GradopsSoftmaxDivergenceBackward",
    1,
    positions(0, 1),
    kDivergenceConstants,
    [](const Call& call, const Tensors& grads) -> Tensors {
      return {Distillation::in(call.arguments).gradient(strided_grad(grads[0]), call.outputs)};
    },
    [](const Call& call, const Tensors& tangents) {
      return row_tangents(call, 1, tangents[0], [&](const Tensors& grads) {
        return Distillation::in(call.arguments).composed_gradient(grads[0]);
      });
    },
    [](Values arguments) -> Tensors {
      refuse_tracked(Checks("softmax_divergence"), {"teacher", tensor_in(arguments[1])});
      return {};
    },
    kDivergenceConstants};

Tensor softmax_divergence_grad(const Tensor& grad, const Tensor& student, const Tensor& teacher,
                               double beta, double temperature) {
  const Checks check("softmax_divergence_grad");
  const Distillation call{student, teacher, beta, temperature};
  const Tensor upstream = call.checked(check).saved({"grad", grad});
  refuse_tracked(check, {"teacher", teacher});
  return call.gradient(upstream,
                       Distillation{student.detach(), teacher, beta, temperature}.divergence());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define(library,
         "_divergence(Tensor student, Tensor teacher, float beta, float temperature, Tensor[] "
         "normalisers) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
         Boxed<boxed_kernel<divergence_kernel>>{}, kDivergenceDerivative);
  define_without_derivative(
      library,
      "_divergence_grad(Tensor student, Tensor teacher, float beta, float temperature, Tensor "
      "student_maximum, Tensor student_log_sum, Tensor teacher_maximum, Tensor teacher_log_sum, "
      "Tensor from_mixture, Tensor grad) -> Tensor",
      Boxed<boxed_kernel<divergence_grad_kernel>>{});
  define_composite(library,
                   "softmax_divergence_grad(Tensor grad, Tensor student, Tensor teacher, *, float "
                   "beta=0., float temperature=1.) -> Tensor",
                   softmax_divergence_grad);
}

}  // namespace gradops
