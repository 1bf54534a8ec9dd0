#include "ops/message/aggregation_composed.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>

#include "core/pattern/messages.h"

namespace gradops {
namespace {

Tensor shut_by_signs(const Tensor& signs, const c10::SymInt& channels) {
  const Tensor each = at::arange(c10::Scalar(channels), signs.options().dtype(at::kLong));
  return signs.index_select(-1, each.div(kSignsPerByte, "floor"))
      .bitwise_right_shift(each.remainder(kSignsPerByte).to(at::kByte))
      .bitwise_and(1)
      .eq(0);
}

}  // namespace

ComposedAggregation::ComposedAggregation(const Aggregation& call, const Aggregated& forward)
    : call_(call), model_(forward.out) {
  if (call.in[kPartX].defined()) {
    activated_ = inputs_of(call.in[kPartX], call.in[kPartEdge]);
    if (call.relu) is_shut_ = activated_.le(0);
    activated_ = through_activation(activated_).add(call.shift);
  } else if (call.relu) {
    is_shut_ = shut_by_signs(forward.signs, model_.sym_size(-1));
  }
  if (call.reduce != Reduce::kSum) find_slopes(forward.statistics);
}

void ComposedAggregation::find_slopes(const Tensor& statistics) {
  const Pattern& pattern = call_.pattern;
  const auto of_rows = [&](int64_t kind) {
    return spread_rows(pattern, statistics.select(-2, kind));
  };
  if (call_.reduce == Reduce::kMean) {
    by_message_ = of_rows(0);
    return;
  }
  const Tensor messages = times_weights(activated_), reference = of_rows(0);
  if (!call_.is_softmax()) {
    const Tensor keys = call_.reduce == Reduce::kMin ? messages.neg() : messages;
    by_message_ = at::where(reference.isnan(), reference, keys.eq(reference).div(of_rows(1)));
    return;
  }
  const auto times_t = [&](const Tensor& x) {
    const Tensor& t = call_.in[kPartT];
    return t.defined() ? x.mul(t.to(x.scalar_type()).unsqueeze(-2)) : x.mul(call_.constant_t);
  };
  const auto row_sums = [&](const Tensor& x) {
    return spread_rows(pattern, sum_entries(pattern, x));
  };
  const Tensor terms = times_t(messages.sub(reference)).exp(), softmax = terms.div(row_sums(terms));
  if (call_.reduce == Reduce::kConstantSoftmax) {
    by_message_ = softmax.detach();
    return;
  }
  const Tensor centred = messages.sub(row_sums(softmax.mul(messages))),
               moment = softmax.mul(centred);
  by_message_ = softmax.add(times_t(moment));
  by_t_ = moment.mul(centred);
}

ByPart ComposedAggregation::gradients(const Tensor& grad, uint32_t wanted) const {
  const auto wants = [&](Part part) { return (wanted & positions(part)) != 0; };
  const Tensor upstream = spread_rows(call_.pattern, wide(grad)), message = times_slopes(upstream);
  const Tensor input = through_activation(times_weights(message));
  ByPart grads;
  if (wants(kPartX))
    grads[kPartX] = call_.by_entry ? input : sum_entries(call_.pattern.transposed(0), input);
  if (wants(kPartEdge)) grads[kPartEdge] = input;
  if (const Tensor& weights = call_.in[kPartWeights]; wants(kPartWeights)) {
    const Tensor terms = message.mul(activated_);
    grads[kPartWeights] = call_.has_flat_weights(model_)
                              ? terms.sum(-1)
                              : terms.sum_to_size_symint(weights.sym_sizes());
  }
  for (Tensor& each : grads) each = each.defined() ? each.to(grad.scalar_type()) : each;
  if (const Tensor& t = call_.in[kPartT]; wants(kPartT)) {
    grads[kPartT] =
        upstream.mul(by_t_).sum(-2).sum_to_size_symint(t.sym_sizes()).to(t.scalar_type());
  }
  return grads;
}

Tensor ComposedAggregation::tangent(const ByPart& changes) const {
  Tensor message =
      times_weights(through_activation(inputs_of(changes[kPartX], changes[kPartEdge])));
  if (changes[kPartWeights].defined())
    message = message.add(activated_.mul(with_channels(changes[kPartWeights])));
  Tensor terms = times_slopes(message);
  if (changes[kPartT].defined())
    terms = terms.add(by_t_.mul(changes[kPartT].to(terms.scalar_type()).unsqueeze(-2)));
  return sum_entries(call_.pattern, terms);
}

Tensor ComposedAggregation::inputs_of(const Tensor& x, const Tensor& edge) const {
  if (call_.by_entry) return wide(x);
  const Tensor gathered = spread_rows(call_.pattern.transposed(0), wide(x));
  return edge.defined() ? gathered.add(edge) : gathered;
}

Tensor ComposedAggregation::with_channels(const Tensor& weights) const {
  return wide(call_.has_flat_weights(model_) ? weights.unsqueeze(-1) : weights);
}

Tensor ComposedAggregation::through_activation(const Tensor& change) const {
  return is_shut_.defined() ? change.masked_fill(is_shut_, 0) : change;
}

Tensor ComposedAggregation::times_weights(const Tensor& x) const {
  const Tensor& weights = call_.in[kPartWeights];
  return weights.defined() ? x.mul(with_channels(weights)) : x;
}

Tensor ComposedAggregation::times_slopes(const Tensor& x) const {
  return by_message_.defined() ? x.mul(by_message_) : x;
}

}  // namespace gradops
