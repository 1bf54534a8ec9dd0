// Compares two arrays on the GPU, with one read of each.
#include "core/index/comparison.h"
#include "cuda/common/device.cuh"

namespace gradops::cuda {
namespace {

constexpr int kCompareThreads = 256;
constexpr int kCompareBlocksPerMultiprocessor = 8;

template <int kWords>
__global__ void __launch_bounds__(kCompareThreads)
    differences_kernel(const __grid_constant__ ComparisonView view) {
  struct alignas(4 * kWords) Pack {
    uint32_t of[kWords];
  };
  const int64_t packs = view.bytes / sizeof(Pack), threads = int64_t{gridDim.x} * kCompareThreads;
  uint32_t different_bits = 0;
  for (int64_t i = int64_t{blockIdx.x} * kCompareThreads + threadIdx.x; i < packs; i += threads) {
    const Pack a = static_cast<const Pack*>(view.first)[i],
               b = static_cast<const Pack*>(view.second)[i];
#pragma unroll
    for (int k = 0; k < kWords; ++k) different_bits |= a.of[k] ^ b.of[k];
  }
  // A write to the host is slow, so a block makes at most one.
  if (__syncthreads_or(different_bits != 0) && threadIdx.x == 0) *view.differs = 1;
}

}  // namespace

void run(const ComparisonView& view, Context& context) {
  const bool packs = (reinterpret_cast<uintptr_t>(view.first) |
                      reinterpret_cast<uintptr_t>(view.second) | view.bytes) %
                         16 ==
                     0;
  const int64_t blocks = smaller(ceil_div(view.bytes, 16 * kCompareThreads),
                                 kCompareBlocksPerMultiprocessor * context.multiprocessors);
  launch(packs ? differences_kernel<4> : differences_kernel<1>, {blocks, kCompareThreads}, context,
         view);
}

}  // namespace gradops::cuda
