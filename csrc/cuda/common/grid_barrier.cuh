// For a kernel that `launch_all_at_once` started.
#pragma once

#include <cooperative_groups.h>

#include "cuda/common/device.cuh"

namespace gradops::cuda {

// Every block must call this once. Only those that need the others' results have to wait.
__device__ __forceinline__ void arrive_at_grid_barrier([[maybe_unused]] bool waits) {
  const cooperative_groups::grid_group grid = cooperative_groups::this_grid();
#if CUDART_VERSION >= 12040
  auto token = grid.barrier_arrive();
  if (waits) grid.barrier_wait(std::move(token));
#else
  grid.sync();
#endif
}

}  // namespace gradops::cuda
