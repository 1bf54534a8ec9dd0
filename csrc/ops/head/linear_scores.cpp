#include "ops/head/linear_scores.h"

#include <ATen/ops/linear.h>

#include "ops/framework/operators.h"

namespace gradops {
namespace {

Tensors linear_scores_kernel(Values arguments) {
  const Head head = Head::in(arguments);
  const Argument input{"input", head.input};
  head.check();
  const Checks check = head.scoring.checks();
  if (head.input.is_meta())
    return PerRow{check, input, head.scoring.target.sym_sizes()}.allocate(kRowScores);
  HeadChunks chunks(head, 0);
  Tensors scores = PerRow{check, input, chunks.targets().sym_sizes()}.allocate(kRowScores);
  chunks.walk([&](const HeadChunks::Chunk& chunk) { score_chunk(chunk, scores); });
  for (Tensor& score : scores) score = chunks.unwalked(score);
  return scores;
}

Tensors recomputed_gradients(const Head& head, ScoresUpstream upstream, uint32_t wanted) {
  HeadChunks chunks(head, wanted, true);
  for (Tensor& operand : upstream.per_row) operand = chunks.walked(operand);
  chunks.walk([&](const HeadChunks::Chunk& chunk) {
    ScoresUpstream own = upstream;
    own.first_class += chunk.first_class;
    for (Tensor& operand : own.per_row) operand = chunk.part_of(operand);
    own.write_gradient(chunk.scoring, chunk.logits, chunk.logits);
  });
  return chunks.gradients();
}

Tensors linear_scores_grad_kernel(Values arguments) {
  const Head head = Head::in(arguments);
  head.check_parts();
  const auto upstream = ScoresUpstream::checked(arguments.slice(Head::kSlots), head.scoring,
                                                {"input", head.input}, head.classes());
  const auto wanted = static_cast<uint32_t>(arguments.back().toInt());
  Tensors gradients = head.input.is_meta() ? allocate_head_gradients(head, wanted)
                                           : recomputed_gradients(head, upstream, wanted);
  for (Tensor& gradient : gradients) gradient = gradient.to(head.input.scalar_type());
  return gradients;
}

Tensor whole_logits(const Head& head) { return at::linear(head.input, head.weight, head.bias); }

Tensors composed_head_gradients(const Head& head, const Tensors& scores, const Tensors& grads,
                                uint32_t wanted) {
  const Tensor grad = head.scoring.composed_gradient(whole_logits(head), scores, grads)
                          .to(head.input.scalar_type());
  const auto as_matrix = [](const Tensor& x) {
    return x.dim() > 1 ? x.reshape_symint({x.sym_numel() / x.sym_size(-1), x.sym_size(-1)})
                       : x.unsqueeze(0);
  };
  Tensors gradients(kHeadParts);
  if ((wanted & positions(kHeadInput)) != 0) gradients[kHeadInput] = grad.matmul(head.weight);
  if ((wanted & positions(kHeadWeight)) != 0)
    gradients[kHeadWeight] =
        as_matrix(grad).t().mm(as_matrix(counted_rows(head.input, head.scoring)));
  if ((wanted & positions(kHeadBias)) != 0) gradients[kHeadBias] = as_matrix(grad).sum(0);
  return gradients;
}

Tensors linear_scores_vjp(const Call& call, const Tensors& grads) {
  return linear_scores_gradients(Head::in(call.arguments),
                                 {call.outputs.begin(), call.outputs.end()}, grads, call.needed);
}

Tensors linear_scores_jvp(const Call& call, const Tensors& tangents) {
  const Head head = Head::in(call.arguments);
  const Tensor logits = whole_logits(head);
  const Tensor change = wide(at::linear(tangents[kHeadInput], head.weight, tangents[kHeadBias]))
                            .add(at::linear(head.input, tangents[kHeadWeight]));
  return row_tangents(call, kLearnedScores, change, [&](const Tensors& grads) {
    return head.scoring.composed_gradient(logits, {call.outputs.begin(), call.outputs.end()},
                                          grads);
  });
}

const Derivative kLinearScoresDerivative = scores_derivative(
    "GradopsLinearScoresBackward", kHeadParts, linear_scores_vjp, linear_scores_jvp);

}  // namespace

Tensors score_chunk(const HeadChunks::Chunk& chunk, const Tensors& scores) {
  Tensors own;
  for (const Tensor& score : scores) own.push_back(chunk.part_of(score));
  chunk.scoring.write_scores(chunk.logits, own);
  return own;
}

Tensors linear_scores(const Head& head) {
  return call_boxed("gradops::_linear_scores", head.slots());
}

Tensors linear_scores_gradients(const Head& head, const Tensors& scores, const Tensors& grads,
                                uint32_t wanted) {
  Stack arguments = head.slots(ScoresUpstream::slots_for(scores, grads));
  if (is_transformed(arguments)) return composed_head_gradients(head, scores, grads, wanted);
  arguments.emplace_back(int64_t{wanted});
  Tensors gradients = call_boxed("gradops::_linear_scores_grad", std::move(arguments));
  for (int part = 0; part < kHeadParts; ++part) {
    if ((wanted & positions(part)) == 0) gradients[part] = Tensor();
  }
  return gradients;
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define(library,
         c10::str("_linear_scores(", Head::schema(),
                  ") -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)")
             .c_str(),
         Boxed<boxed_kernel<linear_scores_kernel>>{}, kLinearScoresDerivative);
  define_without_derivative(
      library,
      c10::str("_linear_scores_grad(", Head::schema(), ", ", ScoresUpstream::kSchema,
               ", int wanted) -> (Tensor, Tensor, Tensor)")
          .c_str(),
      Boxed<boxed_kernel<linear_scores_grad_kernel>>{});
}

}  // namespace gradops
