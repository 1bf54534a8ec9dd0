// For a kernel that `launch_all_at_once` started. Every block arrives, and only those that need the
// others' results wait.
#pragma once

#include <cooperative_groups.h>

#include "cuda/common/device.cuh"

namespace gradops::cuda {

class GridBarrier {
#if CUDART_VERSION >= 12040
 public:
  __device__ __forceinline__ void arrive() {
    token_ = cooperative_groups::this_grid().barrier_arrive();
  }
  __device__ __forceinline__ void wait() {
    cooperative_groups::this_grid().barrier_wait(std::move(token_));
  }

 private:
  cooperative_groups::grid_group::arrival_token token_ = {};
#else
 public:
  __device__ __forceinline__ void arrive() { cooperative_groups::this_grid().sync(); }
  __device__ __forceinline__ void wait() {}
#endif
};

}  // namespace gradops::cuda
