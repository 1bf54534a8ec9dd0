#include "ops/framework/engines.h"

#include "core/block/gate.h"
#include "core/block/rotary.h"
#include "core/pattern/strips.h"
#include "core/slice/norm_formulas.h"
#include "cpu/common/engines.h"
#include "ops/framework/cards.h"
#include "ops/index/build_pattern.h"

#ifdef GRADOPS_WITH_CUDA
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/SmallVector.h>

#include "cuda/strip/strips.h"
#endif

namespace gradops {
namespace {

#ifdef GRADOPS_WITH_CUDA
// The current stream of the current device. The caching allocator reuses memory in stream order, so
// scratch may be freed as soon as its work is queued.
class TorchContext final : public cuda::Context {
 public:
  explicit TorchContext(const cuda::Card& card)
      : Context(card, c10::cuda::getCurrentCUDAStream()) {}

  void* scratch(size_t bytes) override {
    return held_.emplace_back(c10::cuda::CUDACachingAllocator::get()->allocate(bytes)).get();
  }

 private:
  c10::SmallVector<c10::DataPtr, 4> held_;
};
#endif

template <class View>
void run_on_cuda(c10::Device device, [[maybe_unused]] const View& view) {
#ifdef GRADOPS_WITH_CUDA
  const c10::cuda::CUDAGuard guard(device);
  TorchContext context(card_of(guard.current_device()));
  TORCH_CHECK(context.is_served(), "torch_gradops has no code for the GPU ", device,
              ". It needs compute capability 7.5 or later, and a build with that card in "
              "TORCH_CUDA_ARCH_LIST. `python -m torch_gradops` shows both");
  cuda::run(view, context);
#else
  TORCH_CHECK(false, "torch_gradops was built for the CPU only, but got a tensor on ", device,
              ". Put nvcc on PATH and rebuild it: GRADOPS_CUDA=1 pip install --no-build-isolation "
              "--force-reinstall --no-deps <its source>");
#endif
}

template <class View>
void dispatch(c10::Device device, const View& view) {
  if (device.is_cpu()) return cpu::run(view);
  run_on_cuda(device, view);
}

}  // namespace

void run_on(c10::Device device, const SliceView& view) { dispatch(device, view); }
void run_on(c10::Device device, const SegmentView& view) { dispatch(device, view); }
void run_on(c10::Device device, const MatrixVectorView& view) { dispatch(device, view); }
void run_on(c10::Device device, const KeyView& view) { dispatch(device, view); }
void run_on(c10::Device device, const SortView& view) { dispatch(device, view); }
void run_on(c10::Device device, const GroupingView& view) { dispatch(device, view); }
void run_on(c10::Device device, const MatchView& view) { dispatch(device, view); }
void run_on(c10::Device device, const SddmmView& view) { dispatch(device, view); }
void run_on(c10::Device device, const SpmmView& view) { dispatch(device, view); }
void run_on(c10::Device device, const DropoutFactorsView& view) { dispatch(device, view); }
void run_on(c10::Device device, const AttentionView& view) { dispatch(device, view); }
void run_on(c10::Device device, const AttentionGradView& view) { dispatch(device, view); }
void run_on(c10::Device device, const AggregateView& view) { dispatch(device, view); }
void run_on(c10::Device device, const AggregateGradView& view) { dispatch(device, view); }
void run_on(c10::Device device, const NormView& view) { dispatch(device, view); }
void run_on(c10::Device device, const NormGradView& view) { dispatch(device, view); }
void run_on(c10::Device device, const GateView& view) { dispatch(device, view); }
void run_on(c10::Device device, const RotaryView& view) { dispatch(device, view); }
void run_on(c10::Device device, const PlanView& view) { run_on_cuda(device, view); }
void run_on(c10::Device device, const StripPlanView& view) { run_on_cuda(device, view); }
void run_on(c10::Device device, const WithStrips<AttentionView>& call) {
  run_on_cuda(device, call);
}
void run_on(c10::Device device, const WithStrips<AttentionGradView>& call) {
  run_on_cuda(device, call);
}
void run_on(c10::Device device, const LineCheckView& view) { run_on_cuda(device, view); }
void run_on(c10::Device device, const ComparisonView& view) { run_on_cuda(device, view); }
void run_on(c10::Device device, const StackView& view) { run_on_cuda(device, view); }
void run_on(c10::Device device, const UnfoldView& view) { run_on_cuda(device, view); }
void run_on(c10::Device device, const EdgeDotsView& view) { run_on_cuda(device, view); }
void run_on(c10::Device device, const ScalingView& view) { run_on_cuda(device, view); }

bool mixes_dtypes(c10::Device device) { return device.is_cuda(); }

}  // namespace gradops
