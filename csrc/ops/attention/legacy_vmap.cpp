// `jacobian(vectorize=True)` and `is_grads_batched` use PyTorch's older vmap, whose fallback
// refuses an operator that takes a list of tensors. The pattern operators take leading batch dims
// instead.
#include <ATen/LegacyVmapTransforms.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace gradops {
namespace {

bool is_given(const c10::IValue& value) { return value.isTensor() && value.toTensor().defined(); }

void with_leading_batch_dims(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = stack->end() - static_cast<ptrdiff_t>(op.schema().arguments().size());
  std::vector<at::Tensor> batched;
  for (auto argument = arguments; argument != stack->end(); ++argument) {
    if (is_given(*argument)) batched.push_back(argument->toTensor());
  }
  const auto plain = at::MultiBatchVmapTransform::logicalToPhysical(batched);
  const auto* next = plain.begin();
  for (auto argument = arguments; argument != stack->end(); ++argument) {
    if (is_given(*argument)) *argument = next++->tensor();
  }
  op.callBoxed(stack);
  const auto results = stack->end() - static_cast<ptrdiff_t>(op.schema().returns().size());
  for (auto result = results; result != stack->end(); ++result) {
    if (is_given(*result)) *result = plain[0].getPhysicalToLogicalMap().apply(result->toTensor());
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(gradops, Batched, library) {
  for (const char* name :
       {"_sddmm", "_spmm", "_edge_dots", "_edge_sums", "_sloped_scores", "_sloped_sums",
        "_aggregate", "_aggregate_grad", "_spread", "_attention", "_attention_grad",
        "sparse_attention", "sparse_attention_grad", "gat_attention", "gat_attention_grad",
        "gatv2_attention", "gatv2_attention_grad"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<with_leading_batch_dims>());
  }
}

}  // namespace gradops
