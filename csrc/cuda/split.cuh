// Slices too long for one block. A group of slices is cut into parts, one for each block.
#pragma once

#include "cuda/exchange.cuh"
#include "cuda/plans.h"

namespace gradops::cuda {

template <class F>
__device__ __forceinline__ Slots<F> slots_in(void* memory, const Split& split) {
  return {static_cast<typename Slots<F>::Word*>(memory), split.width};
}

// The second pass runs backwards, to begin with what the first left in L2.
__device__ __forceinline__ unsigned first_item(const Split& split) {
  return split.pass == Pass::kMap ? split.items - 1 - blockIdx.x : blockIdx.x;
}

// Turns each thread's partials into its slices' totals. False if this pass ends without them.
template <int kBatch, class F, int N>
__device__ __forceinline__ bool complete(Partial<F> (&partials)[N], const Split& split,
                                         int64_t group, int part, const Team& team,
                                         typename F::Value* scratch) {
  const int column = team.leader & (team.stride - 1);
  if (split.pass == Pass::kMap) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      slots_in<F>(split.totals, split).poll(group, column + i * team.stride, partials[i]);
    }
    return true;
  }
  team_merge(partials, team, scratch);
  if (split.pass == Pass::kWhole) return true;
  const Slots<F> slots = slots_in<F>(split.partials, split);
  const int64_t first = group * split.parts;
  if (team.rank == 0) {
#pragma unroll
    for (int i = 0; i < N; ++i) slots.publish(first + part, column + i * team.stride, partials[i]);
  }
  if (split.pass == Pass::kReduce) return false;
  const auto row_of = [=](int other) { return first + other; };
  gather<kBatch>(partials, slots, split.parts, row_of, column, team, scratch);
  return true;
}

constexpr int kTotalsThreads = 512;
// One 32-byte sector of fp32 partials.
constexpr int kTotalsColumns = 8;

template <class F>
__global__ void __launch_bounds__(kTotalsThreads) totals_kernel(const Split split) {
  const int columns = min(split.width, kTotalsColumns), blocks_per_group = split.width / columns;
  const int64_t group = blockIdx.x / blocks_per_group;
  const Team team = Team::of(kTotalsThreads / columns, columns);
  const int column = blockIdx.x % blocks_per_group * columns + team.leader;
  const auto row_of = [=](int part) { return group * split.parts + part; };
  Partial<F> total[1] = {Partial<F>::empty()};
  gather<8>(total, slots_in<F>(split.partials, split), split.parts, row_of, column, team,
            shared_memory<typename F::Value>());
  if (team.rank == 0) slots_in<F>(split.totals, split).publish(group, column, total[0]);
}

// Runs `kernel` over `groups` groups in the passes that `plan.split` needs. The caller has set its
// `parts`, its `width` (a power of two) and its first `pass`.
template <class F, class Plan>
void launch_passes(void (*kernel)(Plan), Grid grid, int64_t groups, Plan plan, Context& context) {
  Split& split = plan.split;
  grid.blocks = groups * split.parts;
  split.items = grid.blocks;
  const size_t partial_bytes = Slots<F>::bytes(grid.blocks, split.width);
  if (split.pass == Pass::kExchange) {
    // The counter is busy, so it gets a cache line to itself.
    constexpr size_t kCounterBytes = 128;
    char* memory = static_cast<char*>(zeroed_scratch(kCounterBytes + partial_bytes, context));
    split.tickets = reinterpret_cast<unsigned*>(memory);
    split.partials = memory + kCounterBytes;
    grid.cooperative = true;
  } else if (split.pass == Pass::kReduce) {
    split.partials = context.scratch(partial_bytes);
    split.totals = context.scratch(Slots<F>::bytes(groups, split.width));
    launch(kernel, grid, context, plan);
    const int64_t blocks = groups * ceil_div(split.width, kTotalsColumns);
    launch(totals_kernel<F>, {blocks, kTotalsThreads, kTotalsThreads * sizeof(typename F::Value)},
           context, split);
    split.pass = Pass::kMap;
  }
  launch(kernel, grid, context, plan);
}

}  // namespace gradops::cuda
