// The two private operators that serve every score. The backward one reads the inputs alone.
#include "ops/attention/attention.h"

#include "ops/attention/attention_composed.h"
#include "ops/attention/attention_fused.h"
#include "ops/framework/operators.h"

namespace gradops {
namespace {

using torch::jit::Stack;

// The first arguments of both operators. Exported programs hold `score` as the number of a `Score`.
constexpr const char* kSharedSchema =
    "Tensor row, Tensor col, Tensor? value, Tensor? bias, Tensor? edge_key, Tensor? edge_value, "
    "Tensor? att, Tensor? scale, Tensor[] pattern, int score, float? factor, float dropout_p, "
    "Tensor? seed";
enum Position : uint8_t { kPattern = kRoles, kScore, kFactor, kDropoutP, kSeed, kShared };
constexpr size_t kForwardArguments = kShared + 1, kBackwardArguments = kShared + 3;

c10::IValue or_none(const Tensor& tensor) { return tensor.defined() ? tensor : c10::IValue(); }

ByRole leading_tensors(Values values) {
  ByRole tensors;
  std::transform(values.begin(), values.begin() + kRoles, tensors.begin(), tensor_in);
  return tensors;
}

Attention attention_in(Values arguments) {
  const int64_t score = arguments[kScore].toInt();
  TORCH_CHECK_VALUE(score >= 0 && score <= static_cast<int64_t>(Score::kGatV2),
                    "torch_gradops has no attention score ", score);
  return {static_cast<Score>(score),
          leading_tensors(arguments),
          Pattern(arguments[kPattern].toTensorVector()),
          arguments[kFactor].toOptional<double>(),
          arguments[kDropoutP].toDouble(),
          tensor_in(arguments[kSeed])};
}

Stack shared_arguments(const Attention& a) {
  Stack stack;
  for (const Tensor& operand : a.in) stack.push_back(or_none(operand));
  torch::jit::push(stack, a.pattern.arrays(), static_cast<int64_t>(a.score), a.factor, a.dropout_p,
                   or_none(a.seed));
  return stack;
}

void forward_kernel(const c10::OperatorHandle&, Stack* stack) {
  const Values arguments = torch::jit::last(*stack, kForwardArguments);
  const Attention a = attention_in(arguments);
  const bool return_weights = arguments[kShared].toBool();
  const Checks check(a.names().op);
  a.check(check);
  Attended results = check.blaming(kPatternIndices, [&] {
    return can_fuse(a) ? fused_attention(check, a, return_weights)
                       : ComposedAttention(a).results(return_weights);
  });
  torch::jit::drop(*stack, kForwardArguments);
  torch::jit::push(*stack, std::move(results.out), std::move(results.weights));
}

ByRole gradients_from(Values arguments, bool differentiable) {
  const Attention a = attention_in(arguments);
  const Attended grads{tensor_in(arguments[kShared]), tensor_in(arguments[kShared + 1])};
  const Checks check(a.names().grad_op);
  a.check(check);
  a.check_upstream(check, grads);
  auto wanted = static_cast<uint32_t>(arguments[kShared + 2].toInt());
  for (int role = 0; role < kRoles; ++role) {
    if (!a.in[role].defined()) wanted &= ~positions(role);
  }
  return check.blaming(kPatternIndices, [&] {
    return differentiable || !can_fuse(a) ? ComposedAttention(a).gradients(grads, wanted)
                                          : fused_gradients(check, a, grads, wanted);
  });
}

void backward_kernel(const c10::OperatorHandle&, Stack* stack) {
  ByRole results = gradients_from(torch::jit::last(*stack, kBackwardArguments), false);
  torch::jit::drop(*stack, kBackwardArguments);
  for (Tensor& result : results) stack->emplace_back(std::move(result));
}

ByRole call_backward(Stack shared, const Attended& grads, uint32_t wanted) {
  static const auto kOperator =
      c10::Dispatcher::singleton().findSchemaOrThrow("gradops::_attention_grad", "");
  torch::jit::push(shared, or_none(grads.out), or_none(grads.weights), int64_t{wanted});
  kOperator.callBoxed(shared);
  return leading_tensors(shared);
}

Tensors attention_vjp(const Call& call, const Tensors& grads) {
  const auto upstream = [&](size_t i) {
    return i < grads.size() && grads[i].defined() ? strided_grad(grads[i]) : Tensor();
  };
  Stack stack;
  stack.reserve(kBackwardArguments);
  stack.assign(call.arguments.begin(), call.arguments.begin() + kShared);
  for (const Role role : {kValue, kEdgeValue}) {
    if (call[role].isTensor()) stack[role] = call.tensor_or_zeros(role);
  }
  const ByRole results = call_backward(std::move(stack), {upstream(0), upstream(1)}, call.needed);
  return {results.begin(), results.end()};
}

Tensors attention_jvp(const Call& call, const Tensors& tangents) {
  const Attention a = attention_in(call.arguments);
  ByRole changes;
  std::copy(tangents.begin(), tangents.end(), changes.begin());
  const Attended results = ComposedAttention(a).tangents(changes);
  return {results.out, results.weights};
}

Tensors compose_if_tracked(Values arguments) {
  if (std::none_of(arguments.begin(), arguments.end(), is_tracked)) return {};
  const ByRole results = gradients_from(arguments, true);
  return {results.begin(), results.end()};
}

// The result is linear in the values, so their own gradients read only the scores' operands.
uint32_t unread_values(Values /*arguments*/, uint32_t wanted) {
  constexpr uint32_t kValues = positions(kValue, kEdgeValue);
  return (wanted & ~kValues) == 0 ? kValues : 0;
}

const Derivative kForwardDerivative{"GradopsAttentionBackward",
                                    kRoles,
                                    (positions(kRoles) - 1) | positions(kSeed),
                                    positions(),
                                    attention_vjp,
                                    attention_jvp,
                                    nullptr,
                                    positions(),
                                    unread_values};

const Derivative kBackwardDerivative{"GradopsAttentionGradBackward",
                                     0,
                                     positions(),
                                     positions(),
                                     nullptr,
                                     nullptr,
                                     compose_if_tracked};

}  // namespace

Attended attend(const Attention& attention, bool return_weights) {
  static const auto kOperator =
      c10::Dispatcher::singleton().findSchemaOrThrow("gradops::_attention", "");
  Stack stack = shared_arguments(attention);
  stack.emplace_back(return_weights);
  kOperator.callBoxed(stack);
  return {tensor_in(stack[0]), tensor_in(stack[1])};
}

ByRole attention_gradients(const Attention& attention, const Attended& grads, uint32_t wanted) {
  return call_backward(shared_arguments(attention), grads, wanted);
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define(
      library,
      c10::str("_attention(", kSharedSchema, ", bool return_weights) -> (Tensor, Tensor)").c_str(),
      Boxed<forward_kernel>{}, kForwardDerivative);
  define(library,
         c10::str("_attention_grad(", kSharedSchema,
                  ", Tensor? grad, Tensor? weights_grad, int wanted) -> (Tensor, Tensor, Tensor, "
                  "Tensor, Tensor, Tensor, Tensor, Tensor)")
             .c_str(),
         Boxed<backward_kernel>{}, kBackwardDerivative);
}

}  // namespace gradops
