// Slices too long for one block. A panel of slices is cut into parts, one for each block.
#pragma once

#include "cuda/common/per_slice.cuh"
#include "cuda/slice/plans.h"
#include "cuda/slice/slots.cuh"

namespace gradops::cuda {

// The second pass runs backwards, to begin with what the first left in L2.
__device__ __forceinline__ unsigned item_of_block(const Split& split) {
  return split.pass == Pass::kMap ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
}

// Every block merges all the blocks' partials for itself, in the same order.
template <class F, int N>
__device__ __forceinline__ void merge_over_cluster(Partial<F> (&partials)[N], int parts,
                                                   const Team& team, Partial<F>* mailbox) {
  const int column = team.leader;
  if (team.rank == 0) {
#pragma unroll
    for (int i = 0; i < N; ++i) mailbox[column + i * team.stride] = partials[i];
  }
  cluster_arrive();
  cluster_wait();
  // Reading another block's memory is slow, so it is done once: by a warp for a single slice, and
  // otherwise by a thread for each.
  const int width = N * team.stride;
  const Team readers = Team::of(width == 1 ? kWarp : 1, 1);
  if (threadIdx.x < width * readers.size) {
    for (int slice = width == 1 ? 0 : threadIdx.x; slice < width; slice += blockDim.x) {
      Partial<F> total[1] = {Partial<F>::empty()};
#pragma unroll 8
      for (int part = readers.rank; part < parts; part += readers.size)
        total[0].merge(in_cluster_block(mailbox, part)[slice]);
      team_merge(total, readers, nullptr);
      if (readers.rank == 0) mailbox[width + slice] = total[0];
    }
  }
  __syncthreads();
  cluster_arrive();
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const Partial<F> total = mailbox[width + column + i * team.stride];
    partials[i] = {Partial<F>::kTracksMax ? total.reference : partials[i].reference, total.sum};
  }
}

// Turns each thread's partials into its slices' totals; false if this pass ends without them. If
// true, call `leave` last. `mailbox` is shared memory for twice `split.width` partials.
template <class F, int N>
__device__ __forceinline__ bool complete(Partial<F> (&partials)[N], const Split& split,
                                         unsigned panel, int part, const Team& team,
                                         typename F::Value* scratch,
                                         Partial<F>* mailbox = nullptr) {
  if (split.pass == Pass::kMap) {
    wait_for_previous_kernel();
#pragma unroll
    for (int i = 0; i < N; ++i) {
      Slots<F>{split.totals, split.width}.read(panel, team.leader + i * team.stride, partials[i]);
    }
    return true;
  }
  team_merge(partials, team, scratch);
  if constexpr (F::kMaps) {
    if (split.pass == Pass::kCluster) merge_over_cluster(partials, split.parts, team, mailbox);
  }
  if (split.pass != Pass::kReduce) return true;
  if (team.rank == 0) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      Slots<F>{split.partials, split.width}.publish(panel * split.parts + part,
                                                    team.leader + i * team.stride, partials[i]);
    }
  }
  return false;
}

// Keeps a block, and so its shared memory, alive until the rest of its cluster has read that.
__device__ __forceinline__ void leave(const Split& split) {
  if (split.pass == Pass::kCluster) cluster_wait();
}

constexpr int kTotalsThreads = 512;
// One 32-byte sector of fp32 partials.
constexpr int kTotalsColumns = 8;

template <class F>
__global__ void __launch_bounds__(kTotalsThreads) totals_kernel(const Split split) {
  const int columns = min(split.width, kTotalsColumns), blocks_per_panel = split.width / columns;
  const unsigned panel = blockIdx.x / blocks_per_panel;
  const Team team = Team::of(kTotalsThreads / columns, columns);
  const int column = blockIdx.x % blocks_per_panel * columns + team.leader;
  Partial<F> total[1] = {Partial<F>::empty()};
  // The map pass fetches its inputs meanwhile.
  let_next_kernel_start();
  wait_for_previous_kernel();
  gather(total, Slots<F>{split.partials, split.width}, panel * split.parts, split.parts, column,
         team, shared_memory<typename F::Value>());
  if (team.rank == 0) Slots<F>{split.totals, split.width}.publish(panel, column, total[0]);
}

// Runs the first of two passes, and updates `grid` and `plan` for the second. `grid` must have a
// block for each panel.
template <class F, class Plan>
void publish_totals(void (*kernel)(Plan), Grid& grid, Plan& plan, Context& context) {
  Split& split = plan.split;
  Grid parts = grid;
  parts.blocks *= split.parts;
  split.pass = Pass::kReduce;
  split.partials = context.scratch(Slots<F>::bytes(parts.blocks, split.width));
  split.totals = context.scratch(Slots<F>::bytes(grid.blocks, split.width));
  launch(kernel, parts, context, plan);
  const int64_t blocks = grid.blocks * ceil_div(split.width, kTotalsColumns);
  launch(totals_kernel<F>,
         {blocks, kTotalsThreads, kTotalsThreads * sizeof(typename F::Value), true}, context,
         split);
  grid.overlaps = true;
  split.pass = Pass::kMap;
}

// Runs `kernel` over `panels` panels in the passes that `plan.split` needs.
template <class F, class Plan>
void launch_passes(void (*kernel)(Plan), Grid grid, int64_t panels, Plan plan, Context& context) {
  const Split& split = plan.split;
  grid.blocks = panels * split.parts;
  if (split.pass == Pass::kCluster && launch_in_clusters(kernel, grid, split.parts, context, plan))
    return;
  if (split.pass != Pass::kWhole) {
    grid.blocks = panels;
    publish_totals<F>(kernel, grid, plan, context);
    grid.blocks *= split.parts;
  }
  launch(kernel, grid, context, plan);
}

}  // namespace gradops::cuda
