#include "ops/loss/token_losses.h"

#include <ATen/TensorOperators.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/rsub.h>

#include <cmath>

#include "ops/framework/operators.h"

namespace gradops {
namespace {

std::tuple<Tensor, Tensor> token_log_probs(const Tensor& logits, const Tensor& target,
                                           double temperature, int64_t ignore_index) {
  return log_probs_in(token_scores(
      logits, scoring_for("token_log_probs", target, {}, ignore_index, 1, {}, temperature)));
}

Tensor token_log_probs_grad(const Tensor& grad, const Tensor& logits, const Tensor& target,
                            const OptionalTensor& grad_entropy, double temperature,
                            int64_t ignore_index) {
  const Scoring scoring =
      scoring_for("token_log_probs_grad", target, {}, ignore_index, 1, {}, temperature);
  const Tensors scores = token_scores(logits.detach(), scoring);
  const Checks check = scoring.checks();
  const PerRow each{check, {"logits", logits}, target.sym_sizes()};
  return token_scores_gradient(logits, scoring, scores,
                               {each.saved({"grad", grad}),
                                {},
                                each.saved({"grad_entropy", grad_entropy.value_or(Tensor())})});
}

// `cross_entropy` has its classes in the second dim.
Tensor classes_last(const Scoring& scoring, const Tensor& input) {
  ClassTargets{scoring.target, scoring.weight, scoring.ignore_index, count_classes(input)}.check(
      scoring.checks(), {"input", input}, class_dim(input));
  return input.dim() > 2 ? input.movedim(1, -1) : input;
}

// With `widens`, or under autocast, the loss is not rounded to 16 bits.
Tensor scaled_cross_entropy(const Tensor& input, const Tensor& target, const OptionalTensor& weight,
                            int64_t ignore_index, std::string_view reduction, double smoothing,
                            double logit_scale, std::optional<double> softcap, double z_loss,
                            bool widens) {
  const Scoring scoring = scoring_for("cross_entropy", target, weight, ignore_index, logit_scale,
                                      softcap, 1, smoothing);
  const auto terms =
      EntropyTerms::checked(scoring.checks(), reduction, smoothing, z_loss, count_classes(input));
  const Tensor loss = terms.loss(token_scores(classes_last(scoring, input), scoring));
  widens |= !input.device().is_meta() && at::autocast::is_autocast_enabled(input.device().type());
  return widens ? loss : loss.to(input.scalar_type());
}

}  // namespace

Scoring scoring_for(const char* caller, const Tensor& target, const OptionalTensor& weight,
                    int64_t ignore_index, double logit_scale, std::optional<double> softcap,
                    double temperature, double smoothing) {
  const Checks check(caller);
  TORCH_CHECK_VALUE(std::isfinite(logit_scale), caller, ": logit_scale must be finite, but is ",
                    logit_scale);
  if (softcap) check_positive(check, "softcap", *softcap);
  check_positive(check, "temperature", temperature);
  check_smoothing(check, smoothing);
  if (weight) refuse_tracked(check, {"weight", *weight});
  return {target,
          weight.value_or(Tensor()),
          ignore_index,
          logit_scale / softcap.value_or(temperature),
          softcap.value_or(0) / temperature,
          smoothing > 0,
          caller};
}

EntropyTerms EntropyTerms::checked(const Checks& check, std::string_view reduction,
                                   double smoothing, double z_loss, c10::SymInt classes) {
  TORCH_CHECK_VALUE(z_loss >= 0 && std::isfinite(z_loss), check.op,
                    ": z_loss must be finite and not negative, but is ", z_loss);
  return {reduction_named(check, reduction), smoothing, z_loss, std::move(classes)};
}

Tensor EntropyTerms::loss(const Tensors& scores) const {
  // A term with a factor of 0 is left out, because its score may be infinite.
  Tensor rows = smoothing < 1 ? at::rsub(scores[kLabelScore], 0, 1 - smoothing) : Tensor();
  if (smoothing > 0) rows = plus(rows, at::rsub(scores[kSpreadScore], 0, smoothing).div(classes));
  if (z_loss > 0) rows = rows.addcmul(scores[kLogSumScore], scores[kLogSumScore], z_loss);
  if (reduction == at::Reduction::None) return rows;
  if (reduction == at::Reduction::Sum) return rows.sum();
  const Tensor weight = scores[kRowWeight].sum(), mean = rows.sum() / weight;
  // As in PyTorch, a mean without any weight is NaN even where smoothing leaves it a loss.
  return smoothing > 0 ? mean * (weight / weight) : mean;
}

Tensor EntropyTerms::per_row(const Tensor& grad, const Tensors& scores) const {
  const Tensor exact = strided_grad(grad).to(scores[kRowWeight].scalar_type());
  return reduction == at::Reduction::Mean ? exact / scores[kRowWeight].sum() : exact;
}

Tensors EntropyTerms::upstream(const Tensor& per_row, const Tensors& scores) const {
  return {smoothing < 1 ? per_row * (smoothing - 1) : Tensor(),
          z_loss > 0 ? per_row * (2 * z_loss) * scores[kLogSumScore] : Tensor(),
          smoothing > 0 ? (per_row * -smoothing).div(classes) : Tensor()};
}

std::tuple<Tensor, Tensor> log_probs_in(const Tensors& scores) {
  // The backward pass reads the entropies, which the caller may change in place.
  return {scores[kLabelScore], scores[kSpreadScore].clone()};
}

Tensor scaled_cross_entropy_grad(const Tensor& grad, const Tensor& input, const Tensor& target,
                                 const OptionalTensor& weight, int64_t ignore_index,
                                 std::string_view reduction, double smoothing, double logit_scale,
                                 std::optional<double> softcap, double z_loss) {
  const Scoring scoring = scoring_for("cross_entropy_grad", target, weight, ignore_index,
                                      logit_scale, softcap, 1, smoothing);
  const Checks check = scoring.checks();
  const auto terms =
      EntropyTerms::checked(check, reduction, smoothing, z_loss, count_classes(input));
  const Tensor logits = classes_last(scoring, input);
  const PerRow each{
      check,
      {"input", input},
      terms.reduction == at::Reduction::None ? target.sym_sizes() : c10::SymIntArrayRef()};
  const Tensor upstream = each.saved({"grad", grad});
  // The z-loss's gradient depends on the scores, so they are tracked too.
  const Tensors scores = token_scores(logits, scoring);
  const Tensor result = token_scores_gradient(
      logits, scoring, scores, terms.upstream(terms.per_row(upstream, scores), scores));
  return input.dim() > 2 ? result.movedim(-1, 1) : result;
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define_composite(library,
                   "_token_log_probs(Tensor logits, Tensor target, float temperature, int "
                   "ignore_index) -> (Tensor, Tensor)",
                   token_log_probs);
  define_composite(library,
                   "token_log_probs_grad(Tensor grad, Tensor logits, Tensor target, Tensor? "
                   "grad_entropy=None, *, float temperature=1., int ignore_index=-100) -> Tensor",
                   token_log_probs_grad);
  define_composite(library,
                   "_scaled_cross_entropy(Tensor input, Tensor target, Tensor? weight, int "
                   "ignore_index, str reduction, float label_smoothing, float logit_scale, float? "
                   "softcap, float z_loss, bool widens) -> Tensor",
                   scaled_cross_entropy);
}

}  // namespace gradops
