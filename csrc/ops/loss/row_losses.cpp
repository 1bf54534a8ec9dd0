#include "ops/loss/row_losses.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/ones_like.h>

#include <algorithm>
#include <cmath>

#include "ops/framework/tensor_views.h"

namespace gradops {

Tensors PerRow::allocate(size_t count) const {
  Tensors made(count);
  const at::TensorOptions options =
      logits.tensor.options().dtype(accumulation_dtype(logits.tensor));
  for (Tensor& tensor : made) tensor = at::empty_symint(shape, options);
  return made;
}

Tensor PerRow::saved(Argument given) const {
  if (given.tensor.defined() && given.tensor.dim() == 0) check.shape(given, shape);
  return upstream(given);
}

Tensor PerRow::upstream(Argument given) const {
  if (!given.tensor.defined()) return {};
  check.strided(given);
  check.floating(given);
  if (given.tensor.dim() > 0) check.shape(given, shape);
  check.same_device(given, logits);
  const at::ScalarType type = accumulation_dtype(logits.tensor);
  return given.tensor.scalar_type() == type ? given.tensor : given.tensor.to(type);
}

void check_positive(const Checks& check, const char* name, double value) {
  TORCH_CHECK_VALUE(value > 0 && std::isfinite(value), check.op, ": ", name,
                    " must be positive and finite, but is ", value);
}

void refuse_tracked(const Checks& check, Argument constant) {
  TORCH_CHECK(!is_tracked(constant.tensor), check.op, ": ", constant.name,
              " is a tensor that autograd follows, but would get no gradient. Detach it");
}

bool is_transformed(Values values) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kWrappers(
      {Key::Batched, Key::FuncTorchBatched, Key::FuncTorchGradWrapper});
  return std::any_of(values.begin(), values.end(), [&](const c10::IValue& value) {
    return is_tracked(value) || tensor_in(value).key_set().has_any(kWrappers);
  });
}

Tensors row_tangents(const Call& call, size_t count, const Tensor& change,
                     c10::function_ref<Tensor(const Tensors& grads)> gradient) {
  Tensors tangents;
  for (size_t i = 0; i < count; ++i) {
    Tensors grads(count);
    grads[i] = at::ones_like(call.outputs[i]);
    tangents.push_back(gradient(grads).mul(change).sum(-1));
  }
  return tangents;
}

Tensors call_boxed(const char* name, Stack arguments) {
  for (c10::IValue& argument : arguments) {
    if (argument.isTensor() && !argument.toTensor().defined()) argument = c10::IValue();
  }
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(arguments);
  Tensors results(arguments.size());
  std::transform(arguments.begin(), arguments.end(), results.begin(), tensor_in);
  return results;
}

}  // namespace gradops
