#include "ops/message/aggregation_fused.h"

#include <ATen/ops/empty.h>

#include "core/pattern/messages.h"
#include "ops/attention/plans.h"
#include "ops/framework/plain_backward.h"
#include "ops/framework/tensor_views.h"
#include "ops/message/tiled_reduction.h"

namespace gradops {
namespace {

c10::SymDimVector after_batch(const Tensor& model, c10::SymIntArrayRef trailing) {
  c10::SymDimVector shape(model.sym_sizes().slice(0, model.dim() - 2));
  shape.append(trailing.begin(), trailing.end());
  return shape;
}

Tensor empty_after_batch(const Tensor& model, c10::SymIntArrayRef trailing, at::ScalarType type) {
  return at::empty_symint(after_batch(model, trailing), model.options().dtype(type));
}

c10::SymDimVector statistics_shape(const Aggregation& call, const Tensor& model) {
  const c10::SymInt rows = call.pattern.rows();
  if (call.is_sum()) return after_batch(model, {rows, call.reduce == Reduce::kMean ? 1 : 0, 1});
  return after_batch(model, {rows, call.is_softmax() ? 3 : 2, model.sym_size(-1)});
}

c10::SymInt sign_bytes(const Tensor& model) {
  return (model.sym_size(-1) + (kSignsPerByte - 1)) / kSignsPerByte;
}

c10::SymInt sources_of(const Aggregation& call) {
  return call.by_entry ? call.pattern.entries() : call.pattern.columns(0);
}

// The view of one call. It keeps alive what the operands point to.
class MessageCall {
 public:
  MessageCall(const Aggregation& call, const Tensor& model)
      : engine(HeadShape(with_one_head(model, model.dim()), 1), model), rank_(model.dim()) {
    messages.type = engine.type;
    messages.reduction = call.is_sum()       ? Reduction::kSum
                         : call.is_softmax() ? Reduction::kSoftmax
                                             : Reduction::kExtreme;
    messages.batches = engine.batches;
    messages.channels = model.size(-1);
    messages.x = operand(call.in[kPartX]);
    messages.edge = operand(call.in[kPartEdge]);
    messages.weights = operand(call.in[kPartWeights]);
    messages.relu = call.relu;
    messages.shift = call.shift;
    messages.constant_t = call.is_softmax()             ? call.constant_t
                          : call.reduce == Reduce::kMin ? -1
                                                        : 1;
    if (const Tensor& t = call.in[kPartT]; t.defined()) {
      const Tensor each = t.to(accumulation_dtype(model)).unsqueeze(-2);
      messages.t = operand(each.expand_symint(after_batch(model, {1, messages.channels})));
    }
  }

  // `tensor` is [batch..., index, channels] or [batch..., index].
  HeadOperand operand(const Tensor& tensor) {
    return tensor.defined() ? engine.operand(with_one_head(tensor, rank_)) : HeadOperand{};
  }

  RowStatistics statistics(const Tensor& kept) {
    const int64_t kinds = kept.size(-2);
    if (kinds == 0) return {};
    const HeadOperand all = engine.operand(kept);
    const auto kind = [&](int64_t which) {
      HeadOperand one = all;
      one.data = static_cast<char*>(all.data) + which * all.head * kept.element_size();
      return which < kinds ? one : HeadOperand{};
    };
    return kinds == 1 ? RowStatistics{all} : RowStatistics{{}, kind(0), kind(1), kind(2)};
  }

  PatternCall engine;
  Messages messages;

 private:
  static Tensor with_one_head(const Tensor& tensor, int64_t rank) {
    c10::DimVector sizes(tensor.sizes()), strides(tensor.strides());
    for (auto* each : {&sizes, &strides}) {
      if (tensor.dim() < rank) each->push_back(1);
      each->insert(each->end() - 1, 1);
    }
    return plain_view(tensor, sizes, strides);
  }

  int64_t rank_;
};

Signs signs_in(const Tensor& contiguous) {
  if (contiguous.numel() == 0) return {};
  return {static_cast<uint8_t*>(input_data(contiguous)), contiguous.size(-2), contiguous.size(-1)};
}

// The rows of a call that is `by_entry`, whose partners are not to be read.
Lines rows_over_entries(const Pattern& pattern) {
  Lines lines = pattern.lines(pattern.entries().expect_int());
  lines.partners = {};
  return lines;
}

// With `by_entry`, the caller reports malformed indices, because it knows the user's name for them.
template <class View>
void run_blaming(const Checks& check, const Aggregation& call, c10::Device device,
                 const View& view) {
  if (call.by_entry) return run_on(device, view);
  check.blaming(kPatternIndices, [&] { run_on(device, view); });
}

void check_upstream(const Checks& check, const Aggregation& call, const Aggregated& upstream,
                    uint32_t wanted) {
  const Argument grad{"grad", upstream.out}, statistics{"statistics", upstream.statistics},
      signs{"signs", upstream.signs};
  check_aggregation(check, call, grad);
  check_rows(check, grad, grad, call.pattern.rows());
  const bool has_signs = upstream.signs.defined() && upstream.signs.sym_size(-1) != 0;
  const bool reads_inputs =
      !call.is_sum() || (call.relu && !has_signs) || (wanted & positions(kPartWeights)) != 0;
  TORCH_CHECK(call.in[kPartX].defined() || !reads_inputs, check.op, ": x is needed, but is None");
  if (call.reduce != Reduce::kSum) {
    TORCH_CHECK(upstream.statistics.defined() &&
                    upstream.statistics.scalar_type() == accumulation_dtype(upstream.out),
                check.op, ": statistics must be those of the forward pass");
    check.shape(statistics, statistics_shape(call, upstream.out));
    check.same_device(statistics, grad);
  }
  if (!has_signs) return;
  TORCH_CHECK(upstream.signs.scalar_type() == at::kByte, check.op, ": signs must be bytes");
  check.shape(signs, after_batch(upstream.out, {call.pattern.entries(), sign_bytes(upstream.out)}));
  check.same_device(signs, grad);
}

}  // namespace

void check_rows(const Checks& check, Argument operand, Argument model, const c10::SymInt& count) {
  check.strided(operand);
  check.shape(operand, after_batch(model.tensor, {count, model.tensor.sym_size(-1)}));
  check.same_dtype(operand, model);
  check.same_device(operand, model);
}

void check_aggregation(const Checks& check, const Aggregation& call, Argument model) {
  const auto& [x, weights, edge, t] = call.in;
  TORCH_CHECK(model.tensor.dim() >= 2, check.op, ": ", model.name, " has shape ",
              model.tensor.sym_sizes(), ", but must have shape [..., n, channels]");
  call.pattern.check(check, model, 0);
  TORCH_CHECK(call.by_entry ? !edge.defined() : call.pattern.has_columns(), check.op,
              ": pattern must be the `tensors` of a Pattern");
  const c10::SymInt entries = call.pattern.entries();
  if (x.defined()) check_rows(check, {"x", x}, model, sources_of(call));
  if (edge.defined()) check_rows(check, {"edge", edge}, model, entries);
  // A last dim of 1 serves all channels.
  const auto channels_of = [&](const Tensor& operand) {
    const bool is_one = operand.dim() > 0 && TORCH_GUARD_OR_FALSE(operand.sym_size(-1).sym_eq(1));
    return is_one ? c10::SymInt(1) : model.tensor.sym_size(-1);
  };
  if (weights.defined()) {
    const Argument given{"weights", weights};
    check.strided(given);
    check.shape(given, call.has_flat_weights(model.tensor)
                           ? after_batch(model.tensor, {entries})
                           : after_batch(model.tensor, {entries, channels_of(weights)}));
    check.same_dtype(given, model);
    check.same_device(given, model);
  }
  if (!t.defined()) return;
  TORCH_CHECK_VALUE(call.is_softmax(), check.op, ": only reduce='softmax' takes a t");
  const Argument given{"t", t};
  check.strided(given);
  check.floating(given);
  check.shape(given, after_batch(model.tensor, {channels_of(t)}));
  check.same_device(given, model);
}

Aggregated fused_aggregate(const Checks& check, const Aggregation& call) {
  const Tensor& x = call.in[kPartX];
  check_aggregation(check, call, {"x", x});
  const Pattern& pattern = call.pattern;
  const bool keeps_signs = call.is_sum() && call.relu && call.in[kPartEdge].defined();
  Aggregated results{
      empty_after_batch(x, {pattern.rows(), x.sym_size(-1)}, x.scalar_type()),
      at::empty_symint(statistics_shape(call, x), x.options().dtype(accumulation_dtype(x))),
      empty_after_batch(x, {pattern.entries(), keeps_signs ? sign_bytes(x) : 0}, at::kByte)};
  if (!has_work(results.out)) {
    if (has_work(results.statistics)) results.statistics.fill_(1);
    return results;
  }
  if (suits_tiles(call, x)) {
    reduce_in_tiles(call, results);
    return results;
  }
  MessageCall view(call, x);
  Lines lines = call.by_entry ? rows_over_entries(pattern) : pattern.lines(x.size(-2));
  if (call.by_entry) lines.partners = lines.order;
  if (!call.in[kPartWeights].defined() && !call.in[kPartEdge].defined()) lines.order = {};
  const Held<LinePlan> plan = plan_of(pattern, lines);
  run_blaming(check, call, x.device(),
              AggregateView{view.messages,
                            {lines, plan.plan},
                            view.operand(results.out),
                            view.statistics(results.statistics),
                            signs_in(results.signs)});
  return results;
}

ByPart fused_aggregate_gradients(const Checks& check, const Aggregation& call,
                                 const Aggregated& upstream, uint32_t wanted) {
  check_upstream(check, call, upstream, wanted);
  const Tensor &grad = upstream.out, &weights = call.in[kPartWeights], &t = call.in[kPartT];
  const c10::SymInt entries = call.pattern.entries(), channels = grad.sym_size(-1);
  const at::ScalarType type = grad.scalar_type(), exact = accumulation_dtype(grad);
  const auto wants = [&](Part part) { return (wanted & positions(part)) != 0; };
  ByPart grads;
  if (wants(kPartX)) grads[kPartX] = empty_after_batch(grad, {sources_of(call), channels}, type);
  if (wants(kPartEdge)) grads[kPartEdge] = empty_after_batch(grad, {entries, channels}, type);
  if (wants(kPartWeights))
    grads[kPartWeights] = at::empty_symint(weights.sym_sizes(), weights.options());
  if (wants(kPartT)) grads[kPartT] = at::empty_symint(t.sym_sizes(), t.options());
  if (grad.is_meta()) return grads;
  if (grad.numel() == 0 || entries == 0) {
    for (const Tensor& each : grads) {
      if (each.defined()) each.zero_();
    }
    return grads;
  }
  if (wanted == positions(kPartX) && suits_tiles(call, grad)) {
    share_in_tiles(call, upstream, grads[kPartX]);
    return grads;
  }

  MessageCall operands(call, grad);
  AggregateGradView view{operands.messages};
  const Pattern walked = call.by_entry ? call.pattern : call.pattern.transposed(0);
  Lines lines = call.by_entry ? rows_over_entries(walked) : walked.lines(grad.size(-2));
  view.walks_rows = call.by_entry;
  view.holds_softmax_constant = call.reduce == Reduce::kConstantSoftmax;
  view.share = operands.operand(call.is_sum() ? grad : grad.div(upstream.statistics.select(-2, 1)));
  if (call.reduce != Reduce::kSum) view.statistics = operands.statistics(upstream.statistics);
  const Tensor signs = upstream.signs.defined() ? upstream.signs.contiguous() : Tensor();
  if (signs.defined()) view.signs = signs_in(signs);
  view.x_grad = operands.operand(grads[kPartX]);
  view.edge_grad = operands.operand(grads[kPartEdge]);
  if (call.by_entry) {
    view.messages.edge = std::exchange(view.messages.x, {});
    view.edge_grad = std::exchange(view.x_grad, {});
  }

  Tensor weight_sums, t_terms;
  if (wants(kPartWeights) && view.messages.weights.width > 1) {
    view.channel_weights_grad = operands.operand(grads[kPartWeights]);
  } else if (wants(kPartWeights)) {
    const int64_t terms = grad.is_cpu() ? 1 : ceil_div(grad.size(-1), kChannelsPerWeightSum);
    if (terms > 1 || type != exact) weight_sums = empty_after_batch(grad, {entries, terms}, exact);
    view.weight_sums = operands.operand(weight_sums.defined() ? weight_sums : grads[kPartWeights]);
  }
  if (wants(kPartT)) t_terms = empty_after_batch(grad, {walked.rows(), channels}, exact);
  view.t_grad = operands.operand(t_terms);
  if (view.is_plain() && !weights.defined()) lines.order = {};
  const Held<LinePlan> plan = plan_of(walked, lines);
  view.walked = {lines, plan.plan};
  run_blaming(check, call, grad.device(), view);

  if (weight_sums.defined()) grads[kPartWeights].copy_(weight_sums.sum(-1).view(weights.sizes()));
  if (t_terms.defined()) grads[kPartT].copy_(t_terms.sum(-2).sum_to_size(t.sizes()));
  return grads;
}

}  // namespace gradops
