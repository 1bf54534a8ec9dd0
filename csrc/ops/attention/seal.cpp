#include "ops/attention/seal.h"

#include <torch/library.h>

#include "ops/framework/cards.h"

#ifdef GRADOPS_WITH_CUDA
#include <c10/cuda/CUDAGuard.h>

#include <array>
#endif

namespace gradops {
namespace {

std::mutex seals_mutex;

#ifdef GRADOPS_WITH_CUDA
// Attached to the offsets tensor, and so freed with it.
struct Seal final : c10::BackendMeta {
  struct Slot {
    // A weak pointer, so that a new tensor at the same address is not mistaken for these partners.
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> partners{
        at::Tensor().getIntrusivePtr()};
    // Compiled code can write to an array that it was handed, which raises the array's version.
    int64_t versions = 0;
    std::shared_ptr<void> derived;
  };

  // An alias is not sealed.
  c10::intrusive_ptr<BackendMeta> clone(const c10::intrusive_ptr<BackendMeta>&) const override {
    return {};
  }

  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  std::array<Slot, SealedSlot::kKinds> slots;
};
#endif

void unseal(const at::Tensor& offsets) {
  const std::lock_guard<std::mutex> lock(seals_mutex);
  if (offsets.is_cuda()) offsets.unsafeGetTensorImpl()->set_backend_meta({});
}

}  // namespace

#ifdef GRADOPS_WITH_CUDA
void seal(const at::Tensor& offsets) {
  if (!offsets.is_cuda() || offsets.is_inference()) return;
  const c10::cuda::CUDAGuard guard(offsets.device());
  if (!is_capturing()) offsets.unsafeGetTensorImpl()->set_backend_meta(c10::make_intrusive<Seal>());
}

SealedSlot::SealedSlot(Kind kind, const at::Tensor& offsets, const at::Tensor& partners)
    : lock_(seals_mutex) {
  auto* const seal = dynamic_cast<Seal*>(offsets.unsafeGetTensorImpl()->get_backend_meta());
  // A CUDA graph may outlive what is cached here, so a captured call bypasses the cache.
  if (seal == nullptr || is_capturing() || (partners.defined() && partners.is_inference())) {
    lock_.unlock();
    return;
  }
  Seal::Slot& slot = seal->slots[kind];
  const int64_t versions = offsets._version() + (partners.defined() ? partners._version() : 0);
  if (slot.partners._unsafe_get_target() != partners.unsafeGetTensorImpl() ||
      slot.versions != versions) {
    slot = {decltype(slot.partners)(partners.getIntrusivePtr()), versions, nullptr};
  }
  kept_ = &slot.derived;
  // torch.compile warms its CUDA graphs up on a stream of its own. Memory allocated on that stream
  // lies in the graphs' pool, where nothing may stay alive.
  const c10::cuda::CUDAStream current = c10::cuda::getCurrentCUDAStream();
  may_keep_ = current == seal->stream || current == c10::cuda::getDefaultCUDAStream();
}
#else
void seal(const at::Tensor& /*offsets*/) {}
#endif

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  library.def("_seal(Tensor offsets) -> ()", seal);
  library.def("_unseal(Tensor offsets) -> ()", unseal);
}

}  // namespace gradops
