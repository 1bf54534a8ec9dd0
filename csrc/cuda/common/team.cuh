// Reductions over the threads of one block that share a slice, always in the same order.
#pragma once

#include "cuda/common/elements.cuh"

namespace gradops::cuda {

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarp; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / kWarp; }

// These reduce over a whole warp, and give every lane the result.
#if __CUDA_ARCH__ >= 800
__device__ __forceinline__ uint32_t warp_min(uint32_t x) { return __reduce_min_sync(kFullWarp, x); }
__device__ __forceinline__ uint32_t warp_or(uint32_t x) { return __reduce_or_sync(kFullWarp, x); }
#else
__device__ __forceinline__ uint32_t warp_min(uint32_t x) {
  for (int distance = 1; distance < kWarp; distance *= 2)
    x = min(x, __shfl_xor_sync(kFullWarp, x, distance));
  return x;
}
__device__ __forceinline__ uint32_t warp_or(uint32_t x) {
  for (int distance = 1; distance < kWarp; distance *= 2)
    x |= __shfl_xor_sync(kFullWarp, x, distance);
  return x;
}
#endif

// The threads that share a slice: `size` of them, `stride` apart, so that `stride` neighbouring
// teams interleave. Those teams together fill a power-of-two part of a warp, or whole warps.
struct Team {
  int size, stride;
  int rank;    // of this thread
  int leader;  // thread index of rank 0

  // For a power-of-two `size` and `stride`.
  static __device__ __forceinline__ Team of(int size, int stride) {
    const int thread = threadIdx.x, offset = thread & (size * stride - 1) & -stride;
    return {size, stride, offset >> (__ffs(stride) - 1), thread - offset};
  }
  static __device__ __forceinline__ Team whole_block() {
    return {static_cast<int>(blockDim.x), 1, static_cast<int>(threadIdx.x), 0};
  }
};

// Leaves the same result in every member. If teams span warps, the whole block must call this, with
// N * blockDim.x values of shared `scratch`; a team of more than four warps must be the whole
// block.
template <class V, int N, class Op>
__device__ __forceinline__ void team_reduce(V (&values)[N], const Team& team, V* scratch, V neutral,
                                            Op op) {
  const int span = team.size * team.stride;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    if (distance >= team.stride && distance < span) {
#pragma unroll
      for (V& value : values) value = op(value, __shfl_xor_sync(kFullWarp, value, distance));
    }
  }
  const int step = max(team.stride, kWarp);
  if (scratch == nullptr || span <= step) return;
  if constexpr (N == 1) {
    // With many warps, a second round of shuffles beats reading every warp's value.
    if (team.stride == 1 && span > 4 * kWarp) {
      if (lane_index() == 0) scratch[warp_index()] = values[0];
      __syncthreads();
      values[0] = lane_index() * kWarp < span ? scratch[lane_index()] : neutral;
#pragma unroll
      for (int distance = 1; distance < kWarp; distance *= 2) {
        values[0] = op(values[0], __shfl_xor_sync(kFullWarp, values[0], distance));
      }
      __syncthreads();
      return;
    }
  }
#pragma unroll
  for (int i = 0; i < N; ++i) scratch[i * blockDim.x + threadIdx.x] = values[i];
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

template <class V, int N>
__device__ __forceinline__ void team_sum(V (&values)[N], const Team& team, V* scratch) {
  team_reduce(values, team, scratch, V{}, [](V a, V b) { return add_rounded(a, b); });
}

}  // namespace gradops::cuda
