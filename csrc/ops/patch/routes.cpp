#include "ops/patch/routes.h"

#include <ATen/SavedTensorHooks.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <list>

#include "ops/framework/cards.h"
#include "ops/framework/operators.h"

namespace gradops {
namespace {

// PyTorch warns that a kernel of its own is replaced, which here is the point.
struct Silence final : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

// Tests set it to 0, to reach the kernels with small tensors.
int64_t least_gpu_elements = 1 << 24;

// The kernels hold no state, so removing them does not harm a call that runs in another thread.
void route_stock(bool on) {
  using Key = c10::DispatchKey;
  // Never destroyed, because the dispatcher may go first.
  static auto& libraries = *new std::list<torch::Library>;
  libraries.clear();
  if (!on) return;
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  const auto library = [](Key key) -> torch::Library& {
    return libraries.emplace_back(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  };
  torch::Library& composite = library(Key::CompositeImplicitAutograd);
  route_sparse_softmaxes(composite);
  route_sparse_mm(composite);
  route_cross_entropy(composite);
  const auto route = [&](Key autograd_key, Key device_key) {
    torch::Library &autograd = library(autograd_key), &device = library(device_key);
    route_products(autograd);
    route_logsumexp(autograd);
    route_softmax_gradients(device);
  };
  route(Key::AutogradCPU, Key::CPU);
#ifdef GRADOPS_WITH_CUDA
  route(Key::AutogradCUDA, Key::CUDA);
#endif
}

}  // namespace

bool is_plain(const Tensor& tensor) {
  using Key = c10::DispatchKey;
  // Lists the allowed keys, because the set of all other keys differs between versions of PyTorch.
  constexpr c10::DispatchKeySet kPlain{
      Key::CPU,         Key::CUDA,        Key::Sparse,          Key::SparseCsr,
      Key::Conjugate,   Key::Negative,    Key::ADInplaceOrView, Key::AutogradFunctionality,
      Key::AutocastCPU, Key::AutocastCUDA};
  return (tensor.key_set() | kPlain) == kPlain && stands_in_on(tensor.device());
}

bool is_traced() {
  using Key = c10::impl::TorchDispatchModeKey;
  const auto is_on = [](Key key) { return c10::impl::TorchDispatchModeTLS::get_mode(key); };
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer) ||
         c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::PreDispatch) ||
         is_on(Key::PROXY) || is_on(Key::FAKE) || is_on(Key::FUNCTIONAL);
}

bool is_watched() { return c10::impl::TorchDispatchModeTLS::stack_len() > 0 || is_traced(); }

bool has_saved_tensor_hooks() { return at::SavedTensorDefaultHooks::get_hooks().has_value(); }

bool is_too_small_to_gain(const Tensor& tensor) {
  return tensor.numel() < (tensor.is_cuda() ? least_gpu_elements : least_gpu_elements / 8);
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  library.def("_route_stock(bool on) -> ()", route_stock);
  library.def("_exchange_least_rerouted(int elements) -> int",
              [](int64_t elements) { return std::exchange(least_gpu_elements, elements); });
}

}  // namespace gradops
