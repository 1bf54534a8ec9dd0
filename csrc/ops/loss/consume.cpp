#include "ops/loss/consume.h"

#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>

#ifdef GRADOPS_WITH_CUDA
#include <c10/cuda/CUDACachingAllocator.h>
#endif

#include "ops/framework/cards.h"

namespace gradops {
namespace {

// Whether PyTorch's allocator gave the memory to this storage alone. Sharing it with another
// process changes its deleter.
bool is_ordinary_memory(const c10::DataPtr& memory) {
  if (memory.device().is_cpu())
    return memory.get_deleter() == c10::GetCPUAllocator()->raw_deleter();
#ifdef GRADOPS_WITH_CUDA
  auto& allocator = *c10::cuda::CUDACachingAllocator::get();
  // Only the native allocator can tell which memory is a CUDA graph's.
  if (allocator.name() != "native" || memory.get_deleter() != allocator.raw_deleter() ||
      is_capturing()) {
    return false;
  }
  const auto address = reinterpret_cast<size_t>(memory.get());
  for (const auto& segment : allocator.snapshot().segments) {
    if (address >= segment.address && address < segment.address + segment.total_size)
      return segment.owner_private_pool_id == c10::MempoolId_t{0, 0};
  }
#endif
  return false;
}

}  // namespace

at::Tensor consume(const at::Tensor& tensor, const char* message) {
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  // A storage whose memory was lent to NumPy is no longer `resizable`.
  if (!tensor.is_non_overlapping_and_dense() || tensor.numel() == 0 ||
      storage.nbytes() != tensor.nbytes() || !storage.resizable() ||
      !is_ordinary_memory(storage.data_ptr())) {
    return {};
  }
  at::Tensor heir = at::empty({0}, tensor.options());
  const c10::Storage inherited(c10::Storage::use_byte_size_t{}, tensor.nbytes(),
                               storage.set_data_ptr({nullptr, tensor.device()}),
                               storage.allocator(), false);
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_(message);
  storage.set_resizable(false);
  // Code that took the address earlier holds the old storage, which must keep the memory alive.
  storage.set_data_ptr_noswap({nullptr, new c10::Storage(inherited),
                               [](void* held) { delete static_cast<c10::Storage*>(held); },
                               tensor.device()});
  return heir.set_(inherited, 0, tensor.sizes(), tensor.strides());
}

}  // namespace gradops
