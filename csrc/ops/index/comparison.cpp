// Compares two index tensors on a GPU in two steps, so that the caller can queue other work before
// it waits for the answer.
#include <torch/library.h>

#ifdef GRADOPS_WITH_CUDA
#include <ATen/cuda/CUDAEvent.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAGuard.h>

#include <atomic>
#include <memory>

#include "ops/framework/checks.h"
#include "ops/framework/engines.h"
#endif

namespace gradops {
namespace {

#ifdef GRADOPS_WITH_CUDA
struct Answer {
  const at::Tensor differs = at::empty({}, at::TensorOptions(at::kInt).pinned_memory(true));
  at::cuda::CUDAEvent done;
};

// Constructing an Answer takes longer than launching the kernel, so the last one is reused. It is
// never destroyed at exit, when CUDA may be gone.
std::atomic<Answer*> spare_answer{nullptr};

// Attached to the tensor that the caller holds as a handle to the comparison.
struct Comparison final : c10::BackendMeta {
  explicit Comparison(c10::DeviceIndex device) : answer(spare_answer.exchange(nullptr)) {
    if (!answer || answer->done.device_index() != device) answer = std::make_unique<Answer>();
  }
  // The kernel may still write, so the memory must not be reused yet.
  ~Comparison() override {
    if (answer && answer->done.isCreated())
      static_cast<void>(cudaEventSynchronize(answer->done.event()));
  }

  std::unique_ptr<Answer> answer;
};

at::Tensor start_comparison(const at::Tensor& first, const at::Tensor& second) {
  const Checks check("_start_comparison");
  check.like({"second", second}, {"first", first});
  TORCH_CHECK(first.is_cuda() && first.element_size() >= 4, check.op,
              ": first must hold indices on a GPU");
  const c10::cuda::CUDAGuard guard(first.device());
  const auto comparison = c10::make_intrusive<Comparison>(first.device().index());
  auto* const differs = comparison->answer->differs.mutable_data_ptr<int32_t>();
  *differs = 0;
  if (first.numel() > 0) {
    const at::Tensor a = first.contiguous(), b = second.contiguous();
    run_on(a.device(), ComparisonView{a.const_data_ptr(), b.const_data_ptr(),
                                      static_cast<int64_t>(a.nbytes()), differs});
    comparison->answer->done.record(c10::cuda::getCurrentCUDAStream());
  }
  at::Tensor handle = at::empty({0}, at::TensorOptions(at::kInt));
  handle.unsafeGetTensorImpl()->set_backend_meta(comparison);
  return handle;
}

bool are_equal(const at::Tensor& handle) {
  auto* comparison = dynamic_cast<Comparison*>(handle.unsafeGetTensorImpl()->get_backend_meta());
  TORCH_CHECK(comparison != nullptr && comparison->answer,
              "_are_equal: comparison must come from _start_comparison, and be asked only once");
  comparison->answer->done.synchronize();
  const bool are_same = *comparison->answer->differs.const_data_ptr<int32_t>() == 0;
  delete spare_answer.exchange(comparison->answer.release());
  return are_same;
}
#else
at::Tensor start_comparison(const at::Tensor& /*first*/, const at::Tensor& /*second*/) {
  TORCH_CHECK(false, "torch_gradops was built for the CPU only");
}
bool are_equal(const at::Tensor& /*handle*/) { return false; }
#endif

}  // namespace

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  library.def("_start_comparison(Tensor first, Tensor second) -> Tensor", start_comparison);
  library.def("_are_equal(Tensor comparison) -> bool", are_equal);
}

}  // namespace gradops
