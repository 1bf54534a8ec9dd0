// A radix sort in one launch, of as many keys as a block on each multiprocessor can hold. The host
// may not wait to learn whether keys are sorted, or how large they are, and so must queue every
// pass of CUB's sort. Here the device decides, and keys that are in order take no pass at all.
#include <cooperative_groups.h>

#include <cub/block/block_load.cuh>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_scan.cuh>

#include "cuda/common/team.cuh"
#include "cuda/index/sort.h"

namespace gradops::cuda {
namespace {

constexpr int kSortThreads = 1024, kSortedPerThread = 8,
              kSortedPerBlock = kSortThreads * kSortedPerThread;
constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;
// Keys are below 2³¹, which leaves this bit of a survey free.
constexpr uint32_t kOutOfOrder = 1U << 31;

struct GridSortPlan {
  Pairs<uint32_t> pairs;
  int count;
  uint32_t* surveys;  // [blocks]: the bits that some key has, and kOutOfOrder
  uint16_t* counts;   // [blocks][kDigits]
};

using Load =
    cub::BlockLoad<uint32_t, kSortThreads, kSortedPerThread, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
using Sort = cub::BlockRadixSort<uint32_t, kSortThreads, kSortedPerThread, uint32_t>;
using Scan = cub::BlockScan<int, kSortThreads, cub::BLOCK_SCAN_WARP_SCANS>;

struct GridSortMemory {
  union {
    Load::TempStorage load;
    Sort::TempStorage sort;
    Scan::TempStorage scan;
  };
  uint8_t digits[kSortedPerBlock];  // in sorted order
  int firsts[kDigits];              // the place of each digit's first key in the block
  int totals[kDigits];              // of all blocks
  int moves[kDigits];               // from a place in the block to that in the result
  uint32_t surveys[kSortThreads / kWarp];
};

__device__ __forceinline__ uint32_t block_or(uint32_t bits, GridSortMemory& memory) {
  bits = warp_or(bits);
  if (lane_index() == 0) memory.surveys[warp_index()] = bits;
  __syncthreads();
  return warp_or(memory.surveys[lane_index()]);
}

// Returns the block's word of `surveys`, and sets each value to its key's position.
__device__ __forceinline__ uint32_t survey(const GridSortPlan& plan, GridSortMemory& memory) {
  const int first = blockIdx.x * kSortedPerBlock + threadIdx.x;
  uint32_t found = 0;
#pragma unroll
  for (int k = 0; k < kSortedPerThread; ++k) {
    const int at = min(first + k * kSortThreads, plan.count - 1);
    const uint32_t key = plan.pairs.keys[at];
    found |= key | (plan.pairs.keys[max(at - 1, 0)] > key ? kOutOfOrder : 0);
  }
#pragma unroll
  for (int k = 0; k < kSortedPerThread; ++k) {
    if (const int at = first + k * kSortThreads; at < plan.count) plan.pairs.values[at] = at;
  }
  found = block_or(found, memory);
  if (threadIdx.x == 0) plan.surveys[blockIdx.x] = found;
  cooperative_groups::this_grid().sync();
  return block_or(threadIdx.x < gridDim.x ? plan.surveys[threadIdx.x] : 0, memory);
}

// Tells the other blocks how many keys with each digit this one has, and sets `memory.moves`.
__device__ __forceinline__ void agree_on_places(const GridSortPlan& plan, int count,
                                                GridSortMemory& memory) {
  const int digit = threadIdx.x % kDigits;
  const bool leads = threadIdx.x < kDigits;
  if (leads) {
    memory.firsts[digit] =
        partition_point(0, count, [&](int64_t place) { return memory.digits[place] < digit; });
    memory.moves[digit] = -memory.firsts[digit];
    memory.totals[digit] = 0;
  }
  __syncthreads();
  if (leads) {
    const int end = digit + 1 < kDigits ? memory.firsts[digit + 1] : count;
    plan.counts[blockIdx.x * kDigits + digit] = end - memory.firsts[digit];
  }
  cooperative_groups::this_grid().sync();

  int total = 0, earlier = 0;
#pragma unroll 16
  for (unsigned block = threadIdx.x / kDigits; block < gridDim.x; block += kSortThreads / kDigits) {
    const int theirs = plan.counts[block * kDigits + digit];
    total += theirs;
    earlier += block < blockIdx.x ? theirs : 0;
  }
  atomicAdd(memory.totals + digit, total);
  atomicAdd(memory.moves + digit, earlier);
  __syncthreads();
  int lower = 0;
  Scan(memory.scan).ExclusiveSum(leads ? memory.totals[digit] : 0, lower);
  if (leads) memory.moves[digit] += lower;
  __syncthreads();
}

// In place: every block has loaded its pairs before any block learns where to store them.
__device__ __forceinline__ void sort_by_digit(const GridSortPlan& plan, int shift,
                                              GridSortMemory& memory) {
  const int first = blockIdx.x * kSortedPerBlock, count = min(plan.count - first, kSortedPerBlock);
  uint32_t keys[kSortedPerThread], values[kSortedPerThread];
  // The padding has the largest digit and starts last, so a stable sort leaves it last.
  Load(memory.load).Load(plan.pairs.keys + first, keys, count, UINT32_MAX);
  __syncthreads();
  Load(memory.load).Load(plan.pairs.values + first, values, count, 0U);
  __syncthreads();
  Sort(memory.sort).SortBlockedToStriped(keys, values, shift, shift + kDigitBits);
#pragma unroll
  for (int k = 0; k < kSortedPerThread; ++k)
    memory.digits[k * kSortThreads + threadIdx.x] = keys[k] >> shift;
  __syncthreads();
  agree_on_places(plan, count, memory);
#pragma unroll
  for (int k = 0; k < kSortedPerThread; ++k) {
    const int place = k * kSortThreads + threadIdx.x;
    if (place >= count) break;
    const int to = place + memory.moves[(keys[k] >> shift) % kDigits];
    plan.pairs.keys[to] = keys[k];
    plan.pairs.values[to] = values[k];
  }
}

__global__ void __launch_bounds__(kSortThreads)
    grid_sort_kernel(const __grid_constant__ GridSortPlan plan) {
  GridSortMemory& memory = *shared_memory<GridSortMemory>();
  const uint32_t found = survey(plan, memory);
  if ((found & kOutOfOrder) == 0) return;
  const int bits = 32 - __clz(found & ~kOutOfOrder);
#pragma unroll 1
  for (int shift = 0; shift < bits; shift += kDigitBits) {
    if (shift > 0) cooperative_groups::this_grid().sync();
    sort_by_digit(plan, shift, memory);
  }
}

}  // namespace

bool fits_grid_sort(int64_t count, const Context& context) {
  return ceil_div(count, kSortedPerBlock) <=
         std::min({context.multiprocessors, tuning.grid_sort_most_blocks, kSortThreads});
}

bool try_grid_sort(Pairs<uint32_t> pairs, int64_t count, Context& context) {
  static_assert(sizeof(GridSortMemory) <= kLeastSharedBytes);
  const int64_t blocks = ceil_div(count, kSortedPerBlock);
  auto* surveys = static_cast<uint32_t*>(
      context.scratch(blocks * (sizeof(uint32_t) + kDigits * sizeof(uint16_t))));
  return launch_all_at_once(grid_sort_kernel, {blocks, kSortThreads, sizeof(GridSortMemory)},
                            context,
                            GridSortPlan{pairs, static_cast<int>(count), surveys,
                                         reinterpret_cast<uint16_t*>(surveys + blocks)});
}

}  // namespace gradops::cuda
