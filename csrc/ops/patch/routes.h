// The kernels that `patch()` gives PyTorch's own operators. They are in C++ because every call of a
// patched operator passes through them.
#pragma once

#include <torch/library.h>

namespace gradops {

// Each takes a library for the namespace aten, at the dispatch key that its parameter names.
void route_products(torch::Library& autograd);
void route_cross_entropy(torch::Library& composite);
void route_logsumexp(torch::Library& autograd);
void route_softmax_gradients(torch::Library& device);
void route_sparse_softmaxes(torch::Library& composite);
void route_sparse_mm(torch::Library& composite);

// Whether `tensor` is neither traced, transformed, named nor nested, and is on a device that this
// build serves.
bool is_plain(const at::Tensor& tensor);

inline bool is_plain_strided(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && is_plain(tensor);
}

inline bool is_plain_sparse(const at::Tensor& tensor) {
  const at::Layout layout = tensor.layout();
  return (layout == at::kSparse || layout == at::kSparseCsr || layout == at::kSparseCsc) &&
         is_plain(tensor);
}

// Whether a trace is recording the calls. A trace outlives the patch, so it must record PyTorch's
// operators instead of ours.
bool is_traced();

// Whether a trace, or a dispatch mode such as selective checkpointing, sees the calls.
bool is_watched();

// Activation checkpointing works through saved-tensor hooks. It runs a call again, perhaps after
// the patch has begun or ended, and hands the second run's saved tensors to the first run's
// backward pass.
bool has_saved_tensor_hooks();

// Whether `tensor` is so small that a GPU waits for the host's launches, or that the CPU has it in
// cache. PyTorch's extra passes then cost little.
bool is_too_small_to_gain(const at::Tensor& tensor);

// Calls PyTorch's own autograd kernel for the operator `Stock`. The patch replaces that kernel at
// the CPU's and CUDA's autograd keys, so it is reached through AutogradOther.
template <class Stock, class... Arguments>
auto stock_autograd(c10::DispatchKeySet keys, const Arguments&... arguments) {
  return Stock::redispatch((keys & c10::after_autograd_keyset).add(c10::DispatchKey::AutogradOther),
                           arguments...);
}

inline bool is_float(at::ScalarType type) {
  return type == at::kFloat || type == at::kBFloat16 || type == at::kHalf || type == at::kDouble;
}

}  // namespace gradops
