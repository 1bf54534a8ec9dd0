#include "cuda/boundaries.h"
#include "cuda/device.cuh"

namespace gradops::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kPerThread = 4;

struct OffsetPlan {
  OffsetGroups groups;
  Boundaries boundaries;
  int64_t per_batch;
  uint64_t tile_magic;  // 2⁶⁴ / tile_entries, rounded up
};

// The whole warp records the groups that its lanes found to cross tiles.
__device__ __forceinline__ void record_crossings(const Boundaries& boundaries, TileSpan span) {
  const int lane = threadIdx.x % kWarp;
  if (span.last == span.first + 1 && !boundaries.is_long(span)) {
    boundaries.crossings[span.last] = span;
    span.first = span.last;
  }
  for (unsigned lanes = __ballot_sync(kFullWarp, span.first < span.last); lanes != 0;
       lanes &= lanes - 1) {
    const int owner = __ffs(lanes) - 1;
    const TileSpan found{__shfl_sync(kFullWarp, span.first, owner),
                         __shfl_sync(kFullWarp, span.last, owner)};
    for (int tile = found.first + 1 + lane; tile <= found.last; tile += kWarp) {
      boundaries.crossings[tile] = found;
    }
    if (!boundaries.is_long(found)) continue;
    const int count = found.last - found.first + 1;
    unsigned start = lane == 0 ? atomicAdd(boundaries.revisit_count, count) : 0;
    start = __shfl_sync(kFullWarp, start, 0);
    // Only overlapping groups overflow the list, and some other thread is asserting on those.
    if (start + count > 2U * boundaries.tiles) continue;
    for (int i = lane; i < count; i += kWarp) boundaries.revisits[start + i] = found.first + i;
  }
}

// A thread takes consecutive groups, so that most of their start bits go out in one atomic.
template <class Index, bool kBatched>
__global__ void __launch_bounds__(kThreads) mark_offsets_kernel(const OffsetPlan plan) {
  const Boundaries& boundaries = plan.boundaries;
  const int64_t groups = plan.groups.groups, size = plan.groups.batches * (groups + 1);
  const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kPerThread;
  const auto* offsets = static_cast<const Index*>(plan.groups.offsets.data);
  Index bounds[kPerThread + 1];
#pragma unroll
  for (int k = 0; k <= kPerThread; ++k) bounds[k] = offsets[smaller(first + k, size - 1)];

  int64_t batch = kBatched ? first / (groups + 1) : 0, group = first - batch * (groups + 1);
  int64_t word = 0;
  uint32_t bits = 0;
  TileSpan spans[kPerThread];
  bool crosses = false;
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    spans[k] = {};
    if (first + k >= size) continue;
    const bool closes = group == groups;
    const Index begin = bounds[k], end = closes ? begin : bounds[k + 1];
    GRADOPS_DEVICE_ASSERT(begin >= 0 && begin <= end && end <= plan.per_batch &&
                              (group > 0 || begin == 0) && (!closes || begin == plan.per_batch),
                          "offsets must rise from 0 to the number of entries");
    const int64_t entry = batch * plan.per_batch + begin;
    if (begin < end || closes) {
      if (entry >> 5 != word && bits != 0) {
        atomicOr(boundaries.starts + word, bits);
        bits = 0;
      }
      word = entry >> 5;
      bits |= 1U << (entry & 31);
    }
    if (end - begin > 1) {
      spans[k] = {static_cast<int>(__umul64hi(entry, plan.tile_magic)),
                  static_cast<int>(__umul64hi(entry + (end - begin - 1), plan.tile_magic))};
      crosses |= spans[k].first != spans[k].last;
    }
    group = kBatched && closes ? 0 : group + 1;
    batch += kBatched && closes;
  }
  if (bits != 0) atomicOr(boundaries.starts + word, bits);
  if (!__any_sync(kFullWarp, crosses)) return;
#pragma unroll
  for (const TileSpan span : spans) record_crossings(boundaries, span);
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

// The first blocks search for crossings, which is slow but small; the rest stream over the keys.
template <class Index>
__global__ void __launch_bounds__(kThreads) mark_keys_kernel(const __grid_constant__ KeyPlan plan) {
  if (blockIdx.x < plan.crossing_blocks)
    return find_crossing(plan, blockIdx.x * kThreads + threadIdx.x);
  const KeyGroups& groups = plan.groups;
  const int64_t entries = plan.boundaries.entries;
  const int64_t first =
      int64_t{blockIdx.x - plan.crossing_blocks} * (kThreads * kPerThread) + threadIdx.x;
  bool starts[kPerThread] = {}, valid = true;
  for (int d = 0; d < groups.dims; ++d) {
    const Index* keys = static_cast<const Index*>(groups.keys.data) + d * groups.dim_stride;
    Index key[kPerThread], previous[kPerThread];
#pragma unroll
    for (int k = 0; k < kPerThread; ++k) {
      const int64_t entry = smaller(first + k * kThreads, entries - 1);
      key[k] = keys[entry];
      previous[k] = keys[entry - (entry > 0)];
    }
#pragma unroll
    for (int k = 0; k < kPerThread; ++k) {
      valid &= key[k] >= 0 && key[k] < groups.extent[d] && (starts[k] || previous[k] <= key[k]);
      starts[k] |= previous[k] != key[k];
    }
  }
  GRADOPS_DEVICE_ASSERT(valid, "indices must be in range and, if marked coalesced, sorted");
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    const int64_t entry = first + k * kThreads;
    const uint32_t bits = __ballot_sync(kFullWarp, starts[k] || entry == 0 || entry == entries);
    if (threadIdx.x % kWarp == 0 && entry <= entries) plan.boundaries.starts[entry >> 5] = bits;
  }
}

}  // namespace

void mark_boundaries(const SegmentView& view, const Boundaries& boundaries, Context& context) {
  constexpr int kPerBlock = kThreads * kPerThread;
  const OffsetGroups& groups = view.by_offsets;
  if (groups.offsets.data == nullptr) {
    const int crossing_blocks = ceil_div(boundaries.tiles, kThreads);
    launch(view.by_keys.keys.wide ? mark_keys_kernel<int64_t> : mark_keys_kernel<int32_t>,
           {crossing_blocks + ceil_div(boundaries.entries + 1, kPerBlock), kThreads}, context,
           KeyPlan{view.by_keys, boundaries, crossing_blocks});
    return;
  }
  const bool wide = groups.offsets.wide;
  const auto kernel =
      groups.batches > 1
          ? (wide ? mark_offsets_kernel<int64_t, true> : mark_offsets_kernel<int32_t, true>)
          : (wide ? mark_offsets_kernel<int64_t, false> : mark_offsets_kernel<int32_t, false>);
  launch(kernel, {ceil_div(groups.batches * (groups.groups + 1), kPerBlock), kThreads}, context,
         OffsetPlan{groups, boundaries, boundaries.entries / groups.batches,
                    UINT64_MAX / boundaries.tile_entries + 1});
}

}  // namespace gradops::cuda
