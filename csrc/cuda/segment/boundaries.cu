#include "cuda/common/device.cuh"
#include "cuda/segment/boundaries.h"
#include "cuda/segment/key_starts.cuh"

namespace gradops::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kPerThread = 4;  // groups
constexpr int kWindowWords = 256;
constexpr int kKeysPerThread = 8, kKeysPerBlock = kThreads * kKeysPerThread;

struct OffsetPlan {
  OffsetGroups groups;
  Boundaries boundaries;
  int64_t per_batch;
  int64_t batch_threads, threads;
  uint64_t tile_magic;  // 2⁶⁴ / tile_entries, rounded up
};

// The whole warp records the groups that its lanes found to cross tiles.
__device__ __forceinline__ void record_crossings(const Boundaries& boundaries, TileSpan span) {
  constexpr int kTilesForOneLane = 8;
  const int lane = threadIdx.x % kWarp;
  const bool alone = span.last - span.first < kTilesForOneLane && !boundaries.is_long(span);
  for (int tile = span.first + 1; alone && tile <= span.last; ++tile)
    boundaries.crossings[tile] = span;
  for (unsigned lanes = __ballot_sync(kFullWarp, !alone); lanes != 0; lanes &= lanes - 1) {
    const int owner = __ffs(lanes) - 1;
    const TileSpan found{__shfl_sync(kFullWarp, span.first, owner),
                         __shfl_sync(kFullWarp, span.last, owner)};
    for (int tile = found.first + 1 + lane; tile <= found.last; tile += kWarp)
      boundaries.crossings[tile] = found;
    if (!boundaries.is_long(found)) continue;
    const int count = found.last - found.first + 1;
    unsigned start = lane == 0 ? atomicAdd(boundaries.revisit_count, count) : 0;
    start = __shfl_sync(kFullWarp, start, 0);
    // Only overlapping groups overflow the list, and some other thread is asserting on those.
    if (start + count > 2U * boundaries.tiles) continue;
    for (int i = lane; i < count; i += kWarp) boundaries.revisits[start + i] = found.first + i;
  }
}

// The warp's `entries` ascend. It builds their words in shared memory, because global atomics would
// be the bottleneck; only the words that it may share with another warp need those.
__device__ __forceinline__ void set_start_bits(uint32_t* words,
                                               const int64_t (&entries)[kPerThread]) {
  const int lane = threadIdx.x % kWarp;
  const int64_t first_word = __shfl_sync(kFullWarp, entries[0], 0) >> 5;
  const int64_t last =
      (__shfl_sync(kFullWarp, entries[kPerThread - 1], kWarp - 1) >> 5) - first_word;
  if (last >= kWindowWords) {
#pragma unroll
    for (const int64_t entry : entries) atomicOr(words + (entry >> 5), 1U << (entry & 31));
    return;
  }
  uint32_t* window = shared_memory<uint32_t>() + threadIdx.x / kWarp * kWindowWords;
  const int count = static_cast<int>(last) + 1;
  for (int i = lane; i < count; i += kWarp) window[i] = 0;
  __syncwarp();
  uint32_t bits = 0;
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    const auto at = [&](int i) { return static_cast<int>(entries[i] - first_word * 32); };
    bits |= 1U << (at(k) & 31);
    if (k + 1 < kPerThread && at(k + 1) >> 5 == at(k) >> 5) continue;
    atomicOr(window + (at(k) >> 5), bits);
    bits = 0;
  }
  __syncwarp();
  for (int i = lane; i < count; i += kWarp) {
    if (i == 0 || i == count - 1) {
      atomicOr(words + first_word + i, window[i]);
    } else {
      words[first_word + i] = window[i];
    }
  }
}

template <class Index>
__global__ void __launch_bounds__(kThreads) mark_offsets_kernel(const OffsetPlan plan) {
  let_next_kernel_start();
  const Boundaries& boundaries = plan.boundaries;
  const int64_t groups = plan.groups.groups;
  int64_t thread = smaller(int64_t{blockIdx.x} * kThreads + threadIdx.x, plan.threads), base = 0;
  const bool real = thread < plan.threads;
  thread -= real ? 0 : 1;
  const auto* offsets = static_cast<const Index*>(plan.groups.offsets.data);
  if (plan.groups.batches > 1) {
    const int64_t batch = thread / plan.batch_threads;
    thread -= batch * plan.batch_threads;
    offsets += batch * (groups + 1);
    base = batch * plan.per_batch;
  }
  // Past the last group, the final offset repeats: empty groups, whose start bit closes the last.
  const int left = smaller(groups - thread * kPerThread, kPerThread);
  offsets += thread * kPerThread;
  Index bounds[kPerThread + 1];
#pragma unroll
  for (int k = 0; k <= kPerThread; ++k) bounds[k] = offsets[min(k, left)];
  bool valid = (thread == 0 ? bounds[0] == 0 : bounds[0] >= 0) &&
               (left < kPerThread ? bounds[kPerThread] == plan.per_batch
                                  : bounds[kPerThread] <= plan.per_batch);
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) valid &= bounds[k] <= bounds[k + 1];
  GRADOPS_DEVICE_ASSERT(valid, "offsets must rise from 0 to the number of entries");
  if (__any_sync(kFullWarp, !valid)) return;

  const int64_t first = base + bounds[0], end = base + bounds[kPerThread];
  int64_t starts[kPerThread];
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) starts[k] = real ? base + bounds[k] : end;
  set_start_bits(boundaries.starts, starts);

  const auto tile_of = [&](int64_t entry) {
    return static_cast<int>(__umul64hi(entry, plan.tile_magic));
  };
  const bool crosses = real && end > (tile_of(first) + int64_t{1}) * boundaries.tile_entries;
  if (!__any_sync(kFullWarp, crosses)) return;
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    const bool filled = crosses && bounds[k] < bounds[k + 1];
    record_crossings(boundaries,
                     filled ? TileSpan{tile_of(base + bounds[k]), tile_of(base + bounds[k + 1] - 1)}
                            : TileSpan{});
  }
}

struct KeyPlan {
  KeyGroups groups;
  Boundaries boundaries;
  int crossing_blocks;
};

// How many steps 1, 2, ... up to `most` satisfy `holds`, which is true up to some step only.
template <class Predicate>
__device__ __forceinline__ int gallop(int most, Predicate holds) {
  int64_t reach = 1;
  while (reach <= most && holds(reach)) reach *= 2;
  return static_cast<int>(partition_point(reach / 2 + 1, smaller(reach, most + 1), holds) - 1);
}

__device__ __forceinline__ void find_crossing(const KeyPlan& plan, int tile) {
  const Boundaries& boundaries = plan.boundaries;
  const int64_t size = boundaries.tile_entries, edge = tile * size;
  const auto same = [&](int64_t entry) { return plan.groups.compare(entry, edge) == 0; };
  if (tile == 0 || tile >= boundaries.tiles || !same(edge - 1)) return;
  const TileSpan span{
      tile - 1 - gallop(tile - 1, [&](int64_t step) { return same(edge - step * size - 1); }),
      tile + gallop(boundaries.tiles - 1 - tile,
                    [&](int64_t step) { return same(edge + step * size); })};
  boundaries.crossings[tile] = span;
  if (!boundaries.is_long(span)) return;
  boundaries.revisits[atomicAdd(boundaries.revisit_count, 1U)] = tile - 1;
  if (tile == span.last) boundaries.revisits[atomicAdd(boundaries.revisit_count, 1U)] = tile;
}

// Without kAtEdge, all the block's entries exist and none is the first.
template <class Index, bool kAtEdge>
__device__ __forceinline__ void mark_keys(const KeyPlan& plan, int64_t first) {
  const int64_t entries = plan.boundaries.entries;
  const unsigned starts =
      starts_among_keys<Index, kKeysPerThread>(plan.groups, [&](int k, int back) {
        const int64_t entry = first + k * kThreads - back;
        return kAtEdge ? larger(smaller(entry, entries - 1), 0) : entry;
      });
  uint32_t* words = plan.boundaries.starts + (first >> 5);
#pragma unroll
  for (int k = 0; k < kKeysPerThread; ++k) {
    const int64_t entry = first + k * kThreads;
    const uint32_t bits = __ballot_sync(
        kFullWarp, (starts >> k & 1) != 0 || (kAtEdge && (entry == 0 || entry == entries)));
    if (threadIdx.x % kWarp == 0 && bits != 0) words[k * (kThreads / 32)] = bits;
  }
}

// The first blocks search for crossings, which is slow but small; the rest stream over the keys.
template <class Index>
__global__ void __launch_bounds__(kThreads, 5)
    mark_keys_kernel(const __grid_constant__ KeyPlan plan) {
  let_next_kernel_start();
  if (blockIdx.x < plan.crossing_blocks)
    return find_crossing(plan, blockIdx.x * kThreads + threadIdx.x);
  const int64_t first = int64_t{blockIdx.x - plan.crossing_blocks} * kKeysPerBlock;
  if (first == 0 || first + kKeysPerBlock > plan.boundaries.entries) {
    mark_keys<Index, true>(plan, first + threadIdx.x);
  } else {
    mark_keys<Index, false>(plan, first + threadIdx.x);
  }
}

}  // namespace

void mark_boundaries(const SegmentView& view, const Boundaries& boundaries, Context& context) {
  const OffsetGroups& groups = view.by_offsets;
  if (groups.offsets.data == nullptr) {
    const int crossing_blocks = ceil_div(boundaries.tiles, kThreads);
    launch(view.by_keys.keys.wide ? mark_keys_kernel<int64_t> : mark_keys_kernel<int32_t>,
           {crossing_blocks + ceil_div(boundaries.entries + 1, kKeysPerBlock), kThreads}, context,
           KeyPlan{view.by_keys, boundaries, crossing_blocks});
    return;
  }
  const int64_t batch_threads = groups.groups / kPerThread + 1,
                threads = groups.batches * batch_threads;
  launch(
      groups.offsets.wide ? mark_offsets_kernel<int64_t> : mark_offsets_kernel<int32_t>,
      {ceil_div(threads, kThreads), kThreads, kThreads / kWarp * kWindowWords * sizeof(uint32_t)},
      context,
      OffsetPlan{groups, boundaries, boundaries.entries / groups.batches, batch_threads, threads,
                 UINT64_MAX / boundaries.tile_entries + 1});
}

}  // namespace gradops::cuda
