// The kernels that `patch()` gives PyTorch's own operators. Every call of those passes through
// them, which is why they are not in Python.
#pragma once

#include <torch/library.h>

namespace gradops {

// Each takes a library for the namespace aten and the key that its parameter names.
void route_products(torch::Library& autograd);
void route_cross_entropy(torch::Library& composite);
void route_logsumexp(torch::Library& autograd);
void route_softmax_gradients(torch::Library& device);
void route_sparse_softmaxes(torch::Library& composite);
void route_sparse_mm(torch::Library& composite);

// Neither traced, transformed, named nor nested, and on a device that this build serves.
bool is_plain(const at::Tensor& tensor);

inline bool is_plain_strided(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && is_plain(tensor);
}

inline bool is_plain_sparse(const at::Tensor& tensor) {
  const at::Layout layout = tensor.layout();
  return (layout == at::kSparse || layout == at::kSparseCsr || layout == at::kSparseCsc) &&
         is_plain(tensor);
}

// Whether a trace is recording the calls. It must hold PyTorch's operators, because it outlives the
// patch.
bool is_traced();

// Whether a trace, or a dispatch mode such as selective checkpointing, sees the calls.
bool is_watched();

// Activation checkpointing works through such hooks. It runs a call again, perhaps on the other
// side of a patch, and hands what that saved to the first call's backward pass.
bool has_saved_tensor_hooks();

// Whether a GPU is done with `tensor` sooner than the host can launch the kernels for it, or the
// CPU has it in cache, where PyTorch's extra passes cost little.
bool is_too_small_to_gain(const at::Tensor& tensor);

// Calls PyTorch's autograd kernel of `Stock`. The patch replaces it for the CPU's and CUDA's
// autograd keys, but not for AutogradOther.
template <class Stock, class... Arguments>
auto stock_autograd(c10::DispatchKeySet keys, const Arguments&... arguments) {
  return Stock::redispatch((keys & c10::after_autograd_keyset).add(c10::DispatchKey::AutogradOther),
                           arguments...);
}

inline bool is_float(at::ScalarType type) {
  return type == at::kFloat || type == at::kBFloat16 || type == at::kHalf || type == at::kDouble;
}

}  // namespace gradops
