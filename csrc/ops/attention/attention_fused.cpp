#include "ops/attention/attention_fused.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "ops/attention/pattern_products.h"
#include "ops/attention/plans.h"
#include "ops/dense/column_sums.h"
#include "ops/framework/tensor_views.h"

namespace gradops {
namespace {

AttentionOperands operands_of(PatternCall& call, const ByRole& tensors) {
  const auto of = [&](Role role) { return call.operand(tensors[role]); };
  return {of(kRow),     of(kCol),       of(kValue), of(kBias),
          of(kEdgeKey), of(kEdgeValue), of(kAtt),   of(kScale)};
}

AttentionProblem problem_of(PatternCall& call, const Attention& a) {
  ByRole in = a.in;
  if (in[kScale].defined()) in[kScale] = in[kScale].to(accumulation_dtype(a.summed()));
  for (const Role role : {kBias, kAtt, kScale}) in[role] = a.with_every_dim(role, in[role]);
  return {a.score,
          call.type,
          call.batches,
          call.heads,
          call.heads / a.summed().size(-2),
          operands_of(call, in),
          a.scale(),
          a.score == Score::kDot ? 0 : a.negative_slope(),
          call.dropout(a.dropout_p, a.seed)};
}

// A side of the pattern with its plan, which is valid while this object lives.
struct HeldSide {
  HeldSide(const Pattern& side, int64_t partner_count)
      : lines(side.lines(partner_count)), held(plan_of(side, lines)) {}
  PlannedLines planned() const { return {lines, held.plan}; }

  Lines lines;
  Held<LinePlan> held;
};

Tensor empty_as(const Tensor& model) {
  return at::empty_symint(model.sym_sizes(), model.options());
}

// The tensor that the engine writes a gradient to. It is in the accumulation type if it still has
// to be summed to the operand's shape.
Tensor gradient_buffer(const Attention& a, const HeadShape& shape, Role role) {
  const Tensor& given = a.in[role];
  const auto wide_options = given.options().dtype(accumulation_dtype(a.summed()));
  if (role == kAtt)
    return at::empty_symint(shape.with(a.columns(), given.sym_size(-1)), wide_options);
  if (role == kScale) return at::empty_symint(shape.with(a.pattern.rows()), wide_options);
  if (role == kBias) {
    const c10::SymDimVector full = shape.with(a.pattern.entries());
    if (given.sym_sizes() != c10::SymIntArrayRef(full)) return at::empty_symint(full, wide_options);
  }
  return empty_as(given);
}

}  // namespace

bool can_fuse(const Attention& a) {
  const Tensor& model = a.summed();
  const int64_t most = model.scalar_type() == at::kDouble ? kMostUsualHeadWidth : kMostHeadWidth;
  return model.is_meta() ||
         (model.size(-1) <= most && (a.score == Score::kGat || a.in[kRow].size(-1) <= most));
}

Attended fused_attention(const Checks& check, const Attention& a, bool return_weights) {
  const HeadShape shape = a.shape();
  const Tensor& model = a.summed();
  const Tensor out =
      at::empty_symint(shape.with(a.pattern.rows(), model.sym_size(-1)), model.options());
  const Tensor scores = return_weights
                            ? at::empty_symint(shape.with(a.pattern.entries()),
                                               model.options().dtype(accumulation_dtype(model)))
                            : Tensor();
  const bool has_scores = return_weights && has_work(scores);
  if (has_work(out) || has_scores) {
    PatternCall call(shape, model);
    const HeldSide rows(a.pattern, model.size(-3));
    const AttentionView view{problem_of(call, a), rows.planned(), call.operand(out),
                             call.operand(scores)};
    if (!run_by_strips(view, a.pattern)) call.run(check, view);
  }
  if (!return_weights) return {out, {}};
  const Tensor weights = has_scores ? rows_of(a.pattern, scores, true).softmax(scores) : scores;
  return {out, weights.to(model.scalar_type())};
}

ByRole fused_gradients(const Checks& check, const Attention& a, const Attended& grads,
                       uint32_t wanted, const ByRole& places) {
  const HeadShape shape = a.shape();
  const Tensor& model = a.summed();
  ByRole results = places;

  if (model.is_meta() || shape.is_empty()) {
    for (int role = 0; role < kRoles; ++role) {
      if (has_bit(wanted, role) && !places[role].defined()) results[role] = empty_as(a.in[role]);
      if (results[role].defined() && has_work(results[role])) results[role].zero_();
    }
    return results;
  }
  for (int role = 0; role < kRoles; ++role) {
    if (places[role].defined()) continue;
    if (has_bit(wanted, role) || (role <= kValue && a.in[role].defined()))
      results[role] = gradient_buffer(a, shape, static_cast<Role>(role));
  }
  const Tensor out_grad =
      grads.out.defined() ? grads.out
                          : at::zeros({model.size(-1)}, model.options())
                                .expand_symint(shape.with(a.pattern.rows(), model.sym_size(-1)));
  PatternCall call(shape, model);
  const Pattern transpose = a.pattern.transposed(a.columns());
  const HeldSide rows(a.pattern, model.size(-3)), columns(transpose, out_grad.size(-3));
  const AttentionGradView view{problem_of(call, a),         rows.planned(),
                               columns.planned(),           call.operand(out_grad),
                               call.operand(grads.weights), operands_of(call, results)};
  if (!run_by_strips(view, a.pattern, transpose)) call.run(check, view);
  if (has_bit(wanted, kAtt) && model.dim() == 3 && has_work(results[kAtt]))
    results[kAtt] = column_sums(results[kAtt].flatten(1)).view(a.in[kAtt].sizes());
  for (int role = 0; role < kRoles; ++role) {
    results[role] =
        has_bit(wanted, role) ? a.as_gradient(static_cast<Role>(role), results[role]) : Tensor();
  }
  return results;
}

}  // namespace gradops
