#include "cuda/common/team.cuh"
#include "cuda/slice/summary.h"

namespace gradops::cuda {
namespace {

constexpr int kThreads = 512, kPerThread = 16, kPerBlock = kThreads * kPerThread;

struct SummaryPlan {
  Summary summary;
  const void* shares;
  int64_t count;
  void* fewer_shares;  // one for each block; null for the last level
};

template <class A>
__global__ void __launch_bounds__(kThreads) summary_kernel(const SummaryPlan plan) {
  wait_for_previous_kernel();
  const int64_t first = int64_t{blockIdx.x} * kPerBlock + threadIdx.x;
  Pack<A, 2> shares[kPerThread] = {};
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    const int64_t at = first + k * kThreads;
    if (at < plan.count) shares[k] = load_pack<2>(static_cast<const A*>(plan.shares) + 2 * at);
  }
  A totals[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    double sum[1] = {};
#pragma unroll
    for (const Pack<A, 2>& share : shares) sum[0] += share.get(i);
    team_sum(sum, Team::whole_block(), shared_memory<double>());
    totals[i] = static_cast<A>(sum[0]);
  }
  if (threadIdx.x != 0) return;
  if (plan.fewer_shares != nullptr)
    return store_pack(static_cast<A*>(plan.fewer_shares) + 2 * blockIdx.x,
                      Pack<A, 2>::from(totals));
  *static_cast<A*>(plan.summary.loss) = plan.summary.reduced(totals[0], totals[1]);
  *static_cast<A*>(plan.summary.weight) = totals[1];
}

}  // namespace

void summarize(const Summary& summary, Dtype type, const void* shares, int64_t count,
               Context& context) {
  const int64_t blocks = ceil_div(count, kPerBlock);
  void* fewer = blocks > 1 ? context.scratch(blocks * 2 * size_of(type)) : nullptr;
  launch(type == Dtype::kFloat64 ? summary_kernel<double> : summary_kernel<float>,
         {blocks, kThreads, kThreads * sizeof(double), true}, context,
         SummaryPlan{summary, shares, count, fewer});
  if (blocks > 1) summarize(summary, type, fewer, blocks, context);
}

}  // namespace gradops::cuda
