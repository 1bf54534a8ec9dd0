// Reductions over the threads of one block that share a slice, always in the same order.
#pragma once

#include "cuda/elements.cuh"

namespace gradops::cuda {

// `size` threads, `stride` apart; `stride` neighbouring teams interleave. Together they fill a
// power-of-two part of a warp, or whole warps.
struct Team {
  int size, stride;
  int rank;    // of this thread
  int leader;  // thread index of rank 0

  // For a power-of-two `size` and `stride`.
  static __device__ __forceinline__ Team of(int size, int stride) {
    const int thread = thread_index(), offset = thread & (size * stride - 1) & -stride;
    return {size, stride, offset >> (__ffs(stride) - 1), thread - offset};
  }
  static __device__ __forceinline__ Team whole_block() {
    return {static_cast<int>(blockDim.x), 1, thread_index(), 0};
  }
};

// Leaves the same result in every member. If teams span warps, the whole block must call this, with
// N * blockDim.x values of shared `scratch`.
template <class V, int N, class Op>
__device__ __forceinline__ void team_reduce(V (&values)[N], const Team& team, V* scratch, Op op) {
  const int span = team.size * team.stride;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    if (distance >= team.stride && distance < span) {
#pragma unroll
      for (V& value : values) value = op(value, __shfl_xor_sync(kFullWarp, value, distance));
    }
  }
  const int step = max(team.stride, kWarp);
  if (span <= step) return;
#pragma unroll
  for (int i = 0; i < N; ++i) scratch[i * blockDim.x + thread_index()] = values[i];
  __syncthreads();
  const V* column = scratch + team.leader;
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = column[i * blockDim.x];
  for (int member = step; member < span; member += step) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = op(values[i], column[i * blockDim.x + member]);
  }
  __syncthreads();
}

template <class F, int N>
__device__ __forceinline__ void team_merge(Partial<F> (&partials)[N], const Team& team,
                                           typename F::Value* scratch) {
  using V = typename F::Value;
  if (team.size == 1) return;
  V values[N];
  if constexpr (Partial<F>::kTracksPeak) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = partials[i].reference;
    team_reduce(values, team, scratch, [](V a, V b) { return F::Math::max(a, b); });
#pragma unroll
    for (int i = 0; i < N; ++i) partials[i].raise_peak(values[i]);
  }
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = partials[i].sum;
  team_reduce(values, team, scratch, [](V a, V b) { return add_rounded(a, b); });
#pragma unroll
  for (int i = 0; i < N; ++i) partials[i].sum = values[i];
}

}  // namespace gradops::cuda
