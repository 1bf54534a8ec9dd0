#include "core/layer/scaling.h"
#include "cuda/common/team.cuh"

namespace gradops::cuda {
namespace {

constexpr int kScalingThreads = 256, kElements = 8;

__global__ void __launch_bounds__(kScalingThreads)
    scaling_kernel(const __grid_constant__ ScalingView view) {
  const int64_t first = (int64_t{blockIdx.x} * kScalingThreads + threadIdx.x) * kElements;
  const float factor = *view.factor;
  const bool is_aligned = phase_of<4>(view.x) == 0 && phase_of<kElements>(view.result) == 0;
  if (!is_aligned || first + kElements > view.count) {
    for (int64_t i = first; i < smaller(first + kElements, view.count); ++i)
      narrow(view.x[i] * factor, view.result[i]);
    return;
  }
  const Pack<float, 4> halves[] = {load_pack<4>(view.x + first), load_pack<4>(view.x + first + 4)};
  float products[kElements];
#pragma unroll
  for (int i = 0; i < kElements; ++i) products[i] = halves[i / 4].get(i % 4) * factor;
  store_global_pack(view.result + first, Pack<BFloat16, kElements>::from(products));
}

}  // namespace

void run(const ScalingView& view, Context& context) {
  if (view.count > 0)
    launch(scaling_kernel, {ceil_div(view.count, kScalingThreads * kElements), kScalingThreads},
           context, view);
}

}  // namespace gradops::cuda
