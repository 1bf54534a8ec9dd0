// Groups entries by rows and by columns. Small graphs are bound by the host's time for each launch,
// so they take a single launch. Middling graphs share one sort between both sides.
#include <cub/block/block_radix_sort.cuh>

#include "core/index/grouping.h"
#include "cuda/common/team.cuh"
#include "cuda/index/sort.h"

namespace gradops::cuda {
namespace {

// A block sorts words that hold an entry's line in the high bits and its position in the low bits.
constexpr int kBlockThreads = 1024, kPositionBits = 14;
// Odd, so that threads that take consecutive words each use different banks.
constexpr int kFewPerThread = 3, kManyPerThread = 13;
constexpr int64_t kMostBlockLines = 1 << 15;
static_assert(kBlockThreads * kManyPerThread <= 1 << kPositionBits);
static_assert(kMostBlockLines << kPositionBits <= UINT32_MAX);

constexpr int kGroupingThreads = 256;
// Above this, launches no longer matter, and a sort for each side needs less memory.
constexpr int64_t kMostEntriesSortedTogether = 1 << 20;

// A thread's share of a side is `first`, `first + step` and so on.
struct Share {
  int64_t first, step;
};

__device__ __forceinline__ Share share_of_grid() {
  return {int64_t{blockIdx.x} * blockDim.x + threadIdx.x, int64_t{gridDim.x} * blockDim.x};
}

// Every thread of a warp must call it.
__device__ __forceinline__ void report(const GroupingView& view, uint32_t found) {
  found = warp_or(found);
  if (threadIdx.x % warpSize != 0 || found == 0) return;
  if (view.findings != nullptr) {
    atomicOr(view.findings, found);
  } else {
    GRADOPS_DEVICE_ASSERT((found & kFoundMalformed) == 0,
                          "a Pattern's index is out of range, or its offsets don't rise from 0 to "
                          "the number of entries");
  }
}

__device__ __forceinline__ uint32_t check_side(const GroupingView& view, int side, Share share) {
  bool valid = true;
  for (int64_t i = share.first; i < view.given_length(side); i += share.step)
    valid &= view.is_valid(side, i);
  return valid ? 0 : kFoundMalformed;
}

__device__ __forceinline__ void copy_compressed(const GroupingView& view, Share share) {
  const GroupingView::Side& rows = view.sides[0];
  for (int64_t i = share.first; i <= rows.extent; i += share.step)
    rows.offsets.set(i, rows.given[i]);
  for (int64_t i = share.first; i < view.count; i += share.step)
    rows.partners.set(i, view.line_of(1, i));
  report(view, check_side(view, 0, share));
}

// The sorted entries' lines and positions are `line_at(place)` and `entry_at(place)`. Each line
// searches for its own start, so a run of empty lines is shared out like any other.
template <class LineAt, class EntryAt>
__device__ __forceinline__ void write_side(const GroupingView& view, int side, Share share,
                                           LineAt line_at, EntryAt entry_at) {
  const GroupingView::Side& own = view.sides[side];
  uint32_t found = check_side(view, side, share);
  for (int64_t place = share.first; place < view.count; place += share.step) {
    const int64_t entry = entry_at(place);
    own.order.set(place, entry);
    own.partners.set(place, view.line_of(1 - side, entry));
    if (entry != place) found |= found_reordered(side);
  }
  for (int64_t line = share.first; line <= view.lines(side); line += share.step) {
    own.offsets.set(
        line, partition_point(0, view.count, [&](int64_t place) { return line_at(place) < line; }));
  }
  report(view, found);
}

template <int kPerThread>
union GroupingMemory {
  using Sort = cub::BlockRadixSort<uint32_t, kBlockThreads, kPerThread>;
  typename Sort::TempStorage sort;
  uint32_t words[kBlockThreads * kPerThread];
};

struct BlockPlan {
  GroupingView view;
  int line_bits[2];
};

// A block for each side.
template <int kPerThread>
__global__ void __launch_bounds__(kBlockThreads)
    group_in_block_kernel(const __grid_constant__ BlockPlan plan) {
  const GroupingView& view = plan.view;
  const int side = blockIdx.x;
  const Share share{threadIdx.x, kBlockThreads};
  if (view.is_compressed(side)) return copy_compressed(view, share);

  auto& memory = *shared_memory<GroupingMemory<kPerThread>>();
  // The padding has the largest key and starts last, so a stable sort leaves it last.
  for (int i = threadIdx.x; i < kBlockThreads * kPerThread; i += kBlockThreads) {
    memory.words[i] = i < view.count
                          ? (static_cast<uint32_t>(view.line_of(side, i)) << kPositionBits) | i
                          : UINT32_MAX;
  }
  __syncthreads();
  uint32_t words[kPerThread];
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) words[k] = memory.words[threadIdx.x * kPerThread + k];
  __syncthreads();
  typename GroupingMemory<kPerThread>::Sort(memory.sort)
      .Sort(words, kPositionBits, kPositionBits + plan.line_bits[side]);
  __syncthreads();
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) memory.words[threadIdx.x * kPerThread + k] = words[k];
  __syncthreads();
  write_side(
      view, side, share,
      [&](int64_t place) -> int64_t { return memory.words[place] >> kPositionBits; },
      [&](int64_t place) -> int64_t { return memory.words[place] % (1U << kPositionBits); });
}

int key_bits(int64_t keys) { return bits_for(larger(keys, 2)); }

template <int kPerThread>
void group_in_blocks(const GroupingView& view, Context& context) {
  static_assert(sizeof(GroupingMemory<kPerThread>) <= kLeastSharedBytes);
  launch(group_in_block_kernel<kPerThread>, {2, kBlockThreads, sizeof(GroupingMemory<kPerThread>)},
         context, BlockPlan{view, {key_bits(view.lines(0)), key_bits(view.lines(1))}});
}

// The sides from `first_side` on, one for each blockIdx.y, lie end to end in `pairs`. The keys of a
// second side start above those of the first, so sorting keeps the two apart.
template <class Index>
struct SortPlan {
  GroupingView view;
  int first_side;
  Pairs<Index> pairs;

  __device__ int side() const { return first_side + blockIdx.y; }
  __device__ int64_t first_key() const { return blockIdx.y == 0 ? 0 : view.lines(0); }
  __device__ int64_t first_pair() const { return blockIdx.y * view.count; }
};

template <class Index>
__global__ void __launch_bounds__(kGroupingThreads)
    list_pairs_kernel(const __grid_constant__ SortPlan<Index> plan) {
  const Share share = share_of_grid();
  for (int64_t entry = share.first; entry < plan.view.count; entry += share.step) {
    const int64_t at = plan.first_pair() + entry;
    plan.pairs.keys[at] = plan.first_key() + plan.view.line_of(plan.side(), entry);
    plan.pairs.values[at] = entry;
  }
}

template <class Index>
__global__ void __launch_bounds__(kGroupingThreads)
    write_sides_kernel(const __grid_constant__ SortPlan<Index> plan) {
  const Index* keys = plan.pairs.keys + plan.first_pair();
  const Index* entries = plan.pairs.values + plan.first_pair();
  write_side(
      plan.view, plan.side(), share_of_grid(),
      [&](int64_t place) { return static_cast<int64_t>(keys[place]) - plan.first_key(); },
      [&](int64_t place) { return static_cast<int64_t>(entries[place]); });
}

__global__ void __launch_bounds__(kGroupingThreads)
    copy_compressed_kernel(const __grid_constant__ GroupingView view) {
  copy_compressed(view, share_of_grid());
}

template <class Index>
void group_by_sorting(const GroupingView& view, Context& context) {
  const int64_t all_lines = view.lines(0) + view.lines(1);
  const bool together =
      !view.compressed && view.count <= kMostEntriesSortedTogether && all_lines <= INT32_MAX;
  const int sides = together ? 2 : 1;
  const int64_t pairs = sides * view.count, room = round_up(larger(pairs, 1), 64);
  auto* scratch = static_cast<Index*>(context.scratch(4 * room * sizeof(Index)));
  const Pairs<Index> listed{scratch, scratch + room},
      sorted{scratch + 2 * room, scratch + 3 * room};

  const int64_t work = larger(view.count, larger(view.lines(0), view.lines(1)) + 1);
  Grid grid{smaller(ceil_div(work, kGroupingThreads), 64 * context.multiprocessors),
            kGroupingThreads};
  if (view.compressed) launch(copy_compressed_kernel, grid, context, view);
  grid.blocks_y = sides;
  for (int side = view.compressed ? 1 : 0; side < 2; side += sides) {
    if (pairs > 0) {
      launch(list_pairs_kernel<Index>, grid, context, SortPlan<Index>{view, side, listed});
      sort_pairs(listed, sorted, pairs, key_bits(together ? all_lines : view.lines(side)), context);
    }
    launch(write_sides_kernel<Index>, grid, context, SortPlan<Index>{view, side, sorted});
  }
}

}  // namespace

void run(const GroupingView& view, Context& context) {
  const int64_t lines = larger(view.lines(0), view.lines(1));
  if (lines <= kMostBlockLines && view.count <= kBlockThreads * kFewPerThread) {
    group_in_blocks<kFewPerThread>(view, context);
  } else if (lines <= kMostBlockLines && view.count <= kBlockThreads * kManyPerThread) {
    group_in_blocks<kManyPerThread>(view, context);
  } else if (larger(lines, view.count) <= INT32_MAX) {
    group_by_sorting<uint32_t>(view, context);
  } else {
    group_by_sorting<uint64_t>(view, context);
  }
}

}  // namespace gradops::cuda
