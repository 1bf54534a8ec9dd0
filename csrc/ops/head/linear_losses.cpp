// The losses of a linear layer's logits. A mean or a sum takes its gradients in the forward pass,
// which saves computing the logits again.
#include <ATen/TensorOperators.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/ones.h>
#include <torch/csrc/autograd/graph_task.h>

#include "ops/framework/cards.h"
#include "ops/framework/engines.h"
#include "ops/framework/operators.h"
#include "ops/framework/plain_backward.h"
#include "ops/head/linear_scores.h"
#include "ops/loss/token_losses.h"

namespace gradops {
namespace {

// What `_linear_loss` takes after the head.
enum LossSlot : uint8_t { kLossReduction = Head::kSlots, kLossSmoothing, kLossZ, kLossWanted };

EntropyTerms terms_in(Values arguments, const Head& head) {
  return EntropyTerms::checked(head.scoring.checks(), arguments[kLossReduction].toStringView(),
                               arguments[kLossSmoothing].toDouble(), arguments[kLossZ].toDouble(),
                               head.classes());
}

// A target that is no class is reported when its chunk is scored.
Tensor total_weight(const Scoring& scoring, const Tensor& targets, at::ScalarType type) {
  const Tensor counts = targets != scoring.ignore_index;
  if (!scoring.weight.defined()) return counts.sum().to(type);
  const Tensor own = scoring.weight.index_select(0, targets.clamp(0, scoring.weight.numel() - 1));
  return own.masked_fill(counts.logical_not(), 0).sum(type);
}

// Returns the loss, and the wanted gradients for an upstream gradient of 1.
Tensors linear_loss_kernel(Values arguments) {
  const Head head = Head::in(arguments);
  const Argument input{"input", head.input};
  head.check();
  const Checks check = head.scoring.checks();
  const EntropyTerms terms = terms_in(arguments, head);
  TORCH_CHECK_VALUE(terms.reduction != at::Reduction::None, check.op,
                    ": only a mean or a sum has one gradient");
  const auto wanted = static_cast<uint32_t>(arguments[kLossWanted].toInt());
  const auto after = [](const Tensor& loss, const Tensors& gradients) -> Tensors {
    return {loss, gradients[kHeadInput], gradients[kHeadWeight], gradients[kHeadBias]};
  };
  if (head.input.is_meta())
    return after(PerRow{check, input, {}}.allocate(1)[0], allocate_head_gradients(head, wanted));

  HeadChunks chunks(head, wanted);
  const at::ScalarType type = accumulation_dtype(head.input);
  const Tensor per_row = terms.reduction == at::Reduction::Mean
                             ? total_weight(head.scoring, chunks.targets(), type).reciprocal()
                             : at::ones({}, head.input.options().dtype(type));
  const Tensors scores = PerRow{check, input, chunks.targets().sym_sizes()}.allocate(kRowScores);
  chunks.walk([&](const HeadChunks::Chunk& chunk) {
    const Tensors own = score_chunk(chunk, scores);
    ScoresUpstream::checked(ScoresUpstream::slots_for(own, terms.upstream(per_row, own)),
                            chunk.scoring, {"input", chunk.input}, head.classes())
        .write_gradient(chunk.scoring, chunk.logits, chunk.logits);
  });
  return after(terms.loss(scores), chunks.gradients());
}

// `unit * grad`, rounded once. The last backward pass takes over the memory of `unit`.
Tensor times_upstream(const Tensor& unit, const Tensor& grad, at::ScalarType type) {
  // As a 0-D tensor, `grad` would be rounded to the type of `unit`.
  const Tensor factor = grad.unsqueeze(0);
  const PlainBackward plain({unit, grad});
  if (!plain) return (unit * factor).to(type);
  const bool is_last =
      !torch::autograd::get_current_graph_task_keep_graph() && !(unit.is_cuda() && is_capturing());
  Tensor result = is_last && unit.scalar_type() == type ? unit : at::empty_like(unit, type);
  const bool narrows = type == at::kBFloat16 && unit.scalar_type() == at::kFloat &&
                       grad.scalar_type() == at::kFloat && grad.device() == unit.device();
  if (!narrows || !unit.is_cuda() || !unit.is_contiguous())
    return at::mul_out(result, unit, factor);
  run_on(unit.device(), ScalingView{unit.const_data_ptr<float>(), grad.const_data_ptr<float>(),
                                    static_cast<BFloat16*>(result.data_ptr()), unit.numel()});
  return result;
}

Tensors linear_loss_vjp(const Call& call, const Tensors& grads) {
  const Head head = Head::in(call.arguments);
  const Tensor grad = strided_grad(grads[0]);
  const bool is_prepared = (call.needed & ~call[kLossWanted].toInt()) == 0;
  if (!is_prepared || is_transformed(call.arguments) || is_transformed({grad})) {
    const EntropyTerms terms = terms_in(call.arguments, head);
    const Tensors scores = linear_scores(head);
    return linear_scores_gradients(
        head, scores, terms.upstream(terms.per_row(grad, scores), scores), call.needed);
  }
  Tensors gradients(kHeadParts);
  for (int part = 0; part < kHeadParts; ++part) {
    if (call.needs(part))
      gradients[part] = times_upstream(call.outputs[1 + part], grad, call.first_dtype);
  }
  return gradients;
}

const Derivative kLinearLossDerivative{"GradopsLinearCrossEntropyBackward",
                                       kHeadParts,
                                       positions(kHeadParts + 2) - 1,
                                       positions(1, 2, 3),
                                       linear_loss_vjp,
                                       nullptr,
                                       nullptr,
                                       positions(1, 2, 3)};

// Finding the rows that are not ignored waits for the device, so it is skipped under a trace, a
// transform or graph capture.
Head head_for(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
              Scoring scoring) {
  Head head{input, weight, bias.value_or(Tensor()), std::move(scoring)};
  head.check();
  const Tensor& target = head.scoring.target;
  if (at::areAnyTensorSubclassLike({input, weight, target}) || (target.is_cuda() && is_capturing()))
    return head;
  const Tensor rows = (target.reshape(-1).to(at::kLong) != head.scoring.ignore_index).nonzero();
  if (rows.numel() < target.numel()) head.rows = {rows.view(-1)};
  return head;
}

// A bit for each gradient that the forward pass can compute. Gradients in float16 need the loss
// scale, which only the backward pass knows.
uint32_t early_gradients(const Head& head) {
  if (head.input.scalar_type() == at::kHalf) return 0;
  const Stack slots = head.slots();
  uint32_t wanted = 0;
  for (int part = 0; part < kHeadParts; ++part) {
    if (tensor_in(slots[part]).defined() && is_tracked(slots[part])) wanted |= positions(part);
  }
  const c10::AutoGradMode only_transforms(false);
  return is_transformed(slots) ? 0 : wanted;
}

Tensor linear_cross_entropy(const Tensor& input, const Tensor& linear_weight,
                            const OptionalTensor& linear_bias, const Tensor& target,
                            const OptionalTensor& weight, int64_t ignore_index,
                            std::string_view reduction, double smoothing, double logit_scale,
                            std::optional<double> softcap, double z_loss, bool recomputes) {
  const Head head = head_for(input, linear_weight, linear_bias,
                             scoring_for("linear_cross_entropy", target, weight, ignore_index,
                                         logit_scale, softcap, 1, smoothing));
  const auto terms =
      EntropyTerms::checked(head.scoring.checks(), reduction, smoothing, z_loss, head.classes());
  const int64_t wanted =
      recomputes || terms.reduction == at::Reduction::None ? 0 : early_gradients(head);
  if (wanted == 0) return terms.loss(linear_scores(head));
  return call_boxed("gradops::_linear_loss", head.slots({reduction, smoothing, z_loss, wanted}))[0];
}

std::tuple<Tensor, Tensor> linear_token_log_probs(const Tensor& input, const Tensor& linear_weight,
                                                  const OptionalTensor& linear_bias,
                                                  const Tensor& target, int64_t ignore_index,
                                                  double logit_scale, std::optional<double> softcap,
                                                  double temperature) {
  return log_probs_in(
      linear_scores(head_for(input, linear_weight, linear_bias,
                             scoring_for("linear_token_log_probs", target, {}, ignore_index,
                                         logit_scale, softcap, temperature))));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define(library,
         c10::str("_linear_loss(", Head::schema(),
                  ", str reduction, float label_smoothing, float z_loss, int wanted) -> (Tensor, "
                  "Tensor, Tensor, Tensor)")
             .c_str(),
         Boxed<boxed_kernel<linear_loss_kernel>>{}, kLinearLossDerivative);
  define_composite(
      library,
      "_linear_cross_entropy(Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor "
      "target, Tensor? weight, int ignore_index, str reduction, float label_smoothing, float "
      "logit_scale, float? softcap, float z_loss, bool recomputes) -> Tensor",
      linear_cross_entropy);
  define_composite(library,
                   "_linear_token_log_probs(Tensor input, Tensor linear_weight, Tensor? "
                   "linear_bias, Tensor target, int ignore_index, float logit_scale, float? "
                   "softcap, float temperature) -> (Tensor, Tensor)",
                   linear_token_log_probs);
}

}  // namespace gradops
