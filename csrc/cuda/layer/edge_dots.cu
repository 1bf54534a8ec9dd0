// A thread takes one head of one entry. Edge features are narrow, so the pattern engine's teams
// would spend most of their time on finding the entries and on adding up.
#include "core/layer/edge_dots.h"
#include "cuda/common/team.cuh"

namespace gradops::cuda {
namespace {

constexpr int kDotThreads = 256;

template <class T, int N>
__global__ void __launch_bounds__(kDotThreads)
    edge_dots_kernel(const __grid_constant__ EdgeDotsView view) {
  const int64_t place = int64_t{blockIdx.x} * kDotThreads + threadIdx.x;
  if (place >= view.entries * view.heads) return;
  const int64_t vector = view.partners[place], packs = view.width / N;
  const bool is_inside = vector >= 0 && vector < view.vector_count;
  GRADOPS_DEVICE_ASSERT(is_inside, "index out of range");
  if (!is_inside) return;
  const auto* left = static_cast<const Pack<T, N>*>(view.vectors) + vector * packs;
  const auto* right = static_cast<const Pack<T, N>*>(view.features) + place / view.heads * packs;
  Acc<T> sum = 0;
#pragma unroll 4
  for (int64_t k = 0; k < packs; ++k) {
    const Pack<T, N> a = left[k], b = right[k];
#pragma unroll
    for (int i = 0; i < N; ++i) sum += a.get(i) * b.get(i);
  }
  narrow(sum, static_cast<T*>(view.dots)[place]);
}

}  // namespace

void run(const EdgeDotsView& view, Context& context) {
  with_dtype(view.type, [&](auto element) {
    using T = decltype(element);
    const bool has_packs = (reinterpret_cast<uintptr_t>(view.vectors) |
                            reinterpret_cast<uintptr_t>(view.features) | view.width * sizeof(T)) %
                               16 ==
                           0;
    launch(has_packs ? edge_dots_kernel<T, kPackSize<T>> : edge_dots_kernel<T, 1>,
           {ceil_div(view.entries * view.heads, kDotThreads), kDotThreads}, context, view);
  });
}

}  // namespace gradops::cuda
