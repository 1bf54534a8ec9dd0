#include "ops/loss/token_scores.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/zeros_like.h>

#include "ops/dense/softmax.h"
#include "ops/framework/operators.h"

namespace gradops {
namespace {

c10::SymInt last_size(const Tensor& logits) { return logits.dim() > 0 ? logits.sym_size(-1) : 0; }

FormulaOptions options_of(const Scoring& scoring) {
  FormulaOptions options;
  options.scale = scoring.scale;
  options.cap = scoring.cap;
  options.class_share = scoring.smooths ? 1 : 0;
  return options;
}

Tensors scores_kernel(Values arguments) {
  const Argument logits{"logits", arguments[0].toTensor()};
  const Scoring scoring = Scoring::in(arguments.slice(1));
  scoring.check(logits, last_size(logits.tensor));
  Tensors scores =
      PerRow{scoring.checks(), logits, scoring.target.sym_sizes()}.allocate(kRowScores);
  scoring.write_scores(logits.tensor, scores);
  return scores;
}

Tensors scores_grad_kernel(Values arguments) {
  const Tensor& logits = arguments[0].toTensor();
  const Scoring scoring = Scoring::in(arguments.slice(1));
  const auto upstream = ScoresUpstream::checked(arguments.slice(1 + Scoring::kSlots), scoring,
                                                {"logits", logits}, last_size(logits));
  const Tensor result = at::empty_like(logits);
  upstream.write_gradient(scoring, logits, result);
  return {result};
}

Tensors scores_vjp(const Call& call, const Tensors& grads) {
  return {token_scores_gradient(call.tensor(0), Scoring::in(Values(call.arguments).slice(1)),
                                {call.outputs.begin(), call.outputs.end()}, grads)};
}

Tensors scores_jvp(const Call& call, const Tensors& tangents) {
  const Scoring scoring = Scoring::in(Values(call.arguments).slice(1));
  return row_tangents(call, kLearnedScores, tangents[0], [&](const Tensors& grads) {
    return scoring.composed_gradient(call.tensor(0), {call.outputs.begin(), call.outputs.end()},
                                     grads);
  });
}

const Derivative kScoresDerivative =
    scores_derivative("GradopsTokenScoresBackward", 1, scores_vjp, scores_jvp);

}  // namespace

Scoring Scoring::in(Values slots) {
  return {slots[0].toTensor(), tensor_in(slots[1]), slots[2].toInt(),      slots[3].toDouble(),
          slots[4].toDouble(), slots[5].toBool(),   slots[6].toStringRef()};
}

Stack Scoring::between(Stack first, Values rest) const {
  torch::jit::push(first, target, weight, ignore_index, scale, cap, smooths, caller);
  first.insert(first.end(), rest.begin(), rest.end());
  return first;
}

void Scoring::check(Argument rows, const c10::SymInt& classes) const {
  ClassTargets{target, weight, ignore_index, classes}.check(checks(), rows, rows.tensor.dim() - 1);
  TORCH_SYM_CHECK(classes.sym_gt(0), caller, ": there must be at least one class");
}

void Scoring::write_scores(const Tensor& logits, const Tensors& scores) const {
  const Formula capped = smooths ? Formula::kCappedSmoothedScores : Formula::kCappedScores;
  const Formula scaled = smooths ? Formula::kSmoothedScores : Formula::kTokenScores;
  ClassTargets{target, weight, ignore_index, logits.sym_size(-1)}.run(
      checks(), cap != 0 ? capped : scaled, options_of(*this),
      {logits,
       {},
       {},
       {scores[kRowMaximum], scores[kRowExcess], scores[kRowWeight], scores[kLabelScore],
        scores[kLogSumScore], scores[kSpreadScore]}},
      logits.dim() - 1);
}

Tensor Scoring::composed_gradient(const Tensor& logits, const Tensors& scores,
                                  const Tensors& grads) const {
  const Tensor labels = target.to(at::kLong).unsqueeze(-1), ignored = labels == ignore_index;
  const auto upstream = [&](RowScore score) {
    return strided_grad(grads[score]).unsqueeze(-1).masked_fill(ignored, 0);
  };
  const Tensor scaled = wide(logits).masked_fill(ignored, 0) * scale;
  const Tensor bounded = cap != 0 ? scaled.tanh() : Tensor();
  const Tensor z = cap != 0 ? bounded * cap : scaled;
  const Tensor probabilities = dense_softmax(z, z.dim() - 1, {});
  Tensor sum;
  if (grads[kLabelScore].defined()) {
    const Tensor one_hot = at::zeros_like(z).scatter(-1, labels.masked_fill(ignored, 0), 1);
    sum = upstream(kLabelScore) * scores[kRowWeight].unsqueeze(-1) * (one_hot - probabilities);
  }
  if (grads[kLogSumScore].defined()) sum = plus(sum, upstream(kLogSumScore) * probabilities);
  if (grads[kSpreadScore].defined() && smooths) {
    const Tensor weights = weight.defined() ? weight.to(z.scalar_type()) : at::ones_like(z);
    sum = plus(sum, upstream(kSpreadScore) * (weights - probabilities * weights.sum(-1, true)));
  } else if (grads[kSpreadScore].defined()) {
    // Any shift of the log-probabilities cancels. Shifting by their mean rounds the least.
    const Tensor gaps = (z - z.detach().amax(-1, true)).masked_fill(probabilities == 0, 0);
    const Tensor mean = (probabilities.detach() * gaps.detach()).sum(-1, true);
    const Tensor terms = probabilities * (gaps - mean);
    sum = plus(sum, upstream(kSpreadScore) * (probabilities * terms.sum(-1, true) - terms));
  }
  return cap != 0 ? sum * (1 - bounded.square()) * (scale * cap) : sum * scale;
}

Stack ScoresUpstream::slots_for(const Tensors& scores, const Tensors& grads) {
  Stack slots{scores[kRowMaximum], scores[kRowExcess], scores[kSpreadScore]};
  for (int i = 0; i < kLearnedScores; ++i)
    slots.emplace_back(grads[i].defined() ? strided_grad(grads[i]) : Tensor());
  torch::jit::push(slots, 0, c10::IValue());
  return slots;
}

ScoresUpstream ScoresUpstream::checked(Values slots, const Scoring& scoring, Argument rows,
                                       const c10::SymInt& held) {
  ScoresUpstream upstream{{}, slots[6].toInt(), slots[7].isNone() ? held : slots[7].toSymInt()};
  scoring.check(rows, upstream.classes);
  TORCH_CHECK(slots[7].isNone()
                  ? upstream.first_class == 0
                  : upstream.first_class >= 0 && held + upstream.first_class <= upstream.classes,
              scoring.caller, ": the logits have more classes than there are");
  const Checks check = scoring.checks();
  const PerRow each{check, rows, scoring.target.sym_sizes()};
  for (int i = 0; i < kMostPerSlice; ++i) {
    const Tensor& given = tensor_in(slots[i]);
    upstream.per_row[i] =
        i < kLearnedScores ? each.saved({"a saved score", given}) : each.upstream({"grad", given});
  }
  return upstream;
}

void ScoresUpstream::write_gradient(const Scoring& scoring, const Tensor& logits,
                                    const Tensor& result) const {
  const auto share_of = [&](RowScore score) {
    return per_row[kLearnedScores + score].defined() ? 1.0 : 0.0;
  };
  FormulaOptions options = options_of(scoring);
  options.label_share = share_of(kLabelScore);
  options.log_sum_share = share_of(kLogSumScore);
  (scoring.smooths ? options.class_share : options.entropy_share) = share_of(kSpreadScore);
  SliceTensors tensors{logits, {}, result, per_row};
  // With smoothing, the spread score is a sum of log-probabilities. It may be infinite, and the
  // gradient does not need it.
  if (scoring.smooths) tensors.per_slice[2] = Tensor();
  ClassTargets{scoring.target, scoring.weight, scoring.ignore_index, classes}.run(
      scoring.checks(), scoring.cap != 0 ? Formula::kCappedScoresGrad : Formula::kTokenScoresGrad,
      options, tensors, logits.dim() - 1, first_class);
}

Derivative scores_derivative(const char* name, int inputs, decltype(Derivative::vjp) vjp,
                             decltype(Derivative::jvp) jvp) noexcept {
  constexpr uint32_t kConstants = positions(kRowMaximum, kRowExcess, kRowWeight);
  return {
      name,    inputs,    positions(inputs + 2) - 1, kConstants | positions(kSpreadScore), vjp, jvp,
      nullptr, kConstants};
}

Tensors token_scores(const Tensor& logits, const Scoring& scoring) {
  return call_boxed("gradops::_token_scores", scoring.between({logits}));
}

Tensor token_scores_gradient(const Tensor& logits, const Scoring& scoring, const Tensors& scores,
                             const Tensors& grads) {
  Stack arguments = scoring.between({logits}, ScoresUpstream::slots_for(scores, grads));
  if (is_transformed(arguments))
    return scoring.composed_gradient(logits, scores, grads).to(logits.scalar_type());
  return call_boxed("gradops::_token_scores_grad", std::move(arguments))[0];
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define(library,
         c10::str("_token_scores(Tensor logits, ", Scoring::kSchema,
                  ") -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)")
             .c_str(),
         Boxed<boxed_kernel<scores_kernel>>{}, kScoresDerivative);
  define_without_derivative(library,
                            c10::str("_token_scores_grad(Tensor logits, ", Scoring::kSchema, ", ",
                                     ScoresUpstream::kSchema, ") -> Tensor")
                                .c_str(),
                            Boxed<boxed_kernel<scores_grad_kernel>>{});
}

}  // namespace gradops
