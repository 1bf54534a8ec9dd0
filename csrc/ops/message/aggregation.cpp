// The private operators of message passing, and their derivatives.
#include "ops/message/aggregation.h"

#include "ops/framework/operators.h"
#include "ops/message/aggregation_composed.h"
#include "ops/message/aggregation_fused.h"

namespace gradops {
namespace {

using torch::jit::Stack;

// The forward and backward operators both take these arguments after `x`.
constexpr const char* kAggregationSchema =
    "Tensor? weights, Tensor? edge, Tensor? t, Tensor[] pattern, int reduce, bool by_entry, "
    "bool relu, float shift, float constant_t";
enum Slot : uint8_t { kArrays = kParts, kReduce, kByEntry, kRelu, kShift, kConstantT, kSlots };
// The further arguments of the backward operator.
enum GradSlot : uint8_t { kUpstream = kSlots, kStatisticsSlot, kSignsSlot, kWanted, kGradSlots };

c10::IValue or_none(const Tensor& tensor) { return tensor.defined() ? tensor : c10::IValue(); }

ByPart parts_in(Values values) {
  ByPart parts;
  std::transform(values.begin(), values.begin() + kParts, parts.begin(), tensor_in);
  return parts;
}

Aggregation aggregation_in(Values arguments) {
  const int64_t reduce = arguments[kReduce].toInt();
  TORCH_CHECK_VALUE(reduce >= 0 && reduce <= static_cast<int64_t>(Reduce::kConstantSoftmax),
                    "torch_gradops has no reduction ", reduce);
  Aggregation call{parts_in(arguments),
                   Pattern(arguments[kArrays].toTensorVector()),
                   static_cast<Reduce>(reduce),
                   arguments[kByEntry].toBool(),
                   arguments[kRelu].toBool(),
                   arguments[kShift].toDouble(),
                   arguments[kConstantT].toDouble()};
  TORCH_CHECK_VALUE(call.reduce != Reduce::kConstantSoftmax || !call.in[kPartT].defined(),
                    "a softmax that is held constant takes t as a number");
  return call;
}

Stack arguments_of(const Aggregation& call) {
  Stack stack;
  stack.reserve(kGradSlots);
  for (const Tensor& operand : call.in) stack.push_back(or_none(operand));
  torch::jit::push(stack, call.pattern.arrays(), static_cast<int64_t>(call.reduce), call.by_entry,
                   call.relu, call.shift, call.constant_t);
  return stack;
}

void aggregate_kernel(const c10::OperatorHandle&, Stack* stack) {
  const Aggregation call = aggregation_in(torch::jit::last(*stack, kSlots));
  Aggregated results =
      fused_aggregate(Checks(call.by_entry ? "segment_reduce" : "aggregate"), call);
  torch::jit::drop(*stack, kSlots);
  torch::jit::push(*stack, std::move(results.out), std::move(results.statistics),
                   std::move(results.signs));
}

ByPart gradients_in(Values arguments, bool differentiable) {
  const Aggregation call = aggregation_in(arguments);
  const Aggregated upstream{arguments[kUpstream].toTensor(), tensor_in(arguments[kStatisticsSlot]),
                            tensor_in(arguments[kSignsSlot])};
  auto wanted = static_cast<uint32_t>(arguments[kWanted].toInt());
  for (const Part part : {kPartWeights, kPartT}) {
    if (!call.in[part].defined()) wanted &= ~positions(part);
  }
  if (call.by_entry) wanted &= ~positions(kPartEdge);
  if (differentiable) return ComposedAggregation(call, upstream).gradients(upstream.out, wanted);
  const Checks check(call.by_entry ? "segment_reduce_grad" : "aggregate_grad");
  return fused_aggregate_gradients(check, call, upstream, wanted);
}

void aggregate_grad_kernel(const c10::OperatorHandle&, Stack* stack) {
  ByPart results = gradients_in(torch::jit::last(*stack, kGradSlots), false);
  torch::jit::drop(*stack, kGradSlots);
  for (Tensor& result : results) stack->emplace_back(std::move(result));
}

Tensor spread_kernel(const Tensor& x, at::TensorList arrays) {
  const Checks check("gather");
  const Aggregation call{{}, Pattern(arrays), Reduce::kSum, true};
  check_aggregation(check, call, {"x", x});
  check_rows(check, {"x", x}, {"x", x}, call.pattern.rows());
  return fused_aggregate_gradients(check, call, {x}, positions(kPartX))[kPartX];
}

const Operator<decltype(spread_kernel)> kSpread("gradops::_spread");

// A sum is linear in `x` and `edge`, so their gradients read neither. A ReLU does read `x`, unless
// there is an `edge`: the forward pass has then saved the signs.
uint32_t unread_parts(Values arguments, uint32_t wanted) {
  if (arguments[kReduce].toInt() > static_cast<int64_t>(Reduce::kMean)) return 0;
  if (wanted == positions(kPartWeights)) return positions(kPartWeights);
  const bool reads_inputs = (wanted & positions(kPartWeights)) != 0 ||
                            (arguments[kRelu].toBool() && arguments[kPartEdge].isNone());
  return reads_inputs ? 0 : positions(kPartX, kPartEdge);
}

Tensors aggregate_vjp(const Call& saved, const Tensors& grads) {
  Aggregation call = aggregation_in(saved.arguments);
  if ((saved.unread & positions(kPartX)) != 0) call.in[kPartX] = call.in[kPartEdge] = Tensor();
  if (call.in[kPartWeights].defined()) call.in[kPartWeights] = saved.tensor_or_zeros(kPartWeights);
  const ByPart results = aggregate_gradients(
      call, {strided_grad(grads[0]), saved.outputs[1], saved.outputs[2]}, saved.needed);
  return {results.begin(), results.end()};
}

Tensors aggregate_jvp(const Call& dual, const Tensors& tangents) {
  const Aggregation call = aggregation_in(dual.arguments);
  ByPart changes;
  std::copy(tangents.begin(), tangents.end(), changes.begin());
  const Tensors::const_pointer results = dual.outputs.data();
  return {ComposedAggregation(call, {results[0], results[1], results[2]}).tangent(changes)};
}

Tensors compose_tracked_gradients(Values arguments) {
  if (std::none_of(arguments.begin(), arguments.end(), is_tracked)) return {};
  const ByPart results = gradients_in(arguments, true);
  return {results.begin(), results.end()};
}

const Derivative kAggregateDerivative{"GradopsAggregateBackward",
                                      kParts,
                                      positions(kParts) - 1,
                                      positions(1, 2),
                                      aggregate_vjp,
                                      aggregate_jvp,
                                      nullptr,
                                      positions(1, 2),
                                      unread_parts};

const Derivative kAggregateGradDerivative{
    "GradopsAggregateGradBackward", 0, positions(), positions(), nullptr, nullptr,
    compose_tracked_gradients};

const Derivative kSpreadDerivative{
    "GradopsGatherBackward",
    1,
    positions(),
    positions(),
    [](const Call& call, const Tensors& grads) -> Tensors {
      return {sum_entries(Pattern(call[1].toTensorVector()), strided_grad(grads[0]))};
    },
    [](const Call& call, const Tensors& tangents) -> Tensors {
      return {spread_rows(Pattern(call[1].toTensorVector()), tangents[0])};
    }};

}  // namespace

Aggregated aggregate(const Aggregation& call) {
  static const auto kOperator =
      c10::Dispatcher::singleton().findSchemaOrThrow("gradops::_aggregate", "");
  Stack stack = arguments_of(call);
  kOperator.callBoxed(stack);
  return {stack[0].toTensor(), stack[1].toTensor(), stack[2].toTensor()};
}

ByPart aggregate_gradients(const Aggregation& call, const Aggregated& upstream, uint32_t wanted) {
  static const auto kOperator =
      c10::Dispatcher::singleton().findSchemaOrThrow("gradops::_aggregate_grad", "");
  Stack stack = arguments_of(call);
  torch::jit::push(stack, upstream.out, or_none(upstream.statistics), or_none(upstream.signs),
                   int64_t{wanted});
  kOperator.callBoxed(stack);
  return parts_in(stack);
}

Tensor spread_rows(const Pattern& pattern, const Tensor& x) { return kSpread(x, pattern.arrays()); }

Tensor sum_entries(const Pattern& pattern, const Tensor& values) {
  return aggregate({{values}, pattern, Reduce::kSum, true}).out;
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define(library,
         c10::str("_aggregate(Tensor x, ", kAggregationSchema, ") -> (Tensor, Tensor, Tensor)")
             .c_str(),
         Boxed<aggregate_kernel>{}, kAggregateDerivative);
  define(library,
         c10::str("_aggregate_grad(Tensor? x, ", kAggregationSchema,
                  ", Tensor grad, Tensor? statistics, Tensor? signs, int wanted) -> (Tensor, "
                  "Tensor, Tensor, Tensor)")
             .c_str(),
         Boxed<aggregate_grad_kernel>{}, kAggregateGradDerivative);
  define(library, "_spread(Tensor x, Tensor[] pattern) -> Tensor", spread_kernel,
         kSpreadDerivative);
}

}  // namespace gradops
