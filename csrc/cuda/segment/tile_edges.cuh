// Finds the groups on either side of a tile's edges, in offsets or in sorted keys.
#pragma once

#include "cuda/common/bulk_copy.cuh"
#include "cuda/common/team.cuh"
#include "cuda/segment/tile_plan.h"

namespace gradops::cuda {

// Where a tile lies. It is kept in shared memory, so that it takes no registers from the formulas.
struct TilePlace {
  unsigned problem, index;
  unsigned outer;
  int heads;
  int64_t first_head, first_entry;
  char *a, *b, *result;  // at the problem's first head

  // `tile` is numbered through the tiles of all problems.
  static __device__ __forceinline__ unsigned problem_of(const TilePlan& plan, unsigned tile) {
    return plan.problems == 1 ? 0 : tile / plan.tiles;
  }

  __device__ __forceinline__ void move_to(const TilePlan& plan, unsigned own_problem,
                                          unsigned tile) {
    problem = own_problem, index = tile;
    const unsigned whole = problem / plan.sheets;
    outer = whole / plan.batches;
    first_entry = (whole - outer * plan.batches) * plan.entries;
    first_head = int64_t{problem - whole * plan.sheets} * plan.pitch;
    heads = smaller(plan.pitch, plan.heads - first_head);
    const auto start_of = [&](const TileOperand& operand) {
      return operand.data + outer * operand.outer + first_head * operand.inner;
    };
    a = start_of(plan.a), b = start_of(plan.b), result = start_of(plan.result);
  }
};

static __shared__ TilePlace place;

__device__ __forceinline__ IndexArray offsets_of(const TilePlan& plan, unsigned problem) {
  if (plan.batches == 1) return plan.offsets;
  return plan.offsets.from(problem / plan.sheets % plan.batches * (plan.groups + 1));
}

// The whole warp searches. Neighbouring tiles find the same edge even in malformed offsets, so
// every offset is checked by some tile.
__device__ __forceinline__ TileEdge edge_in_offsets(const TilePlan& plan, IndexArray offsets,
                                                    unsigned tile) {
  constexpr int kProbes = (1 << kProbeBits) / kWarp;
  if (tile == 0) return {0, offsets[0], 0};
  const uint64_t edge = uint64_t{tile} * plan.tile_entries << kFractionBits, last = plan.groups - 1;
  uint64_t before = tile == plan.tiles ? last : 0;
#pragma unroll 1
  for (int bits = tile == plan.tiles ? -1 : plan.top_probe_bits; bits >= 0; bits -= kProbeBits) {
    uint64_t positions[kProbes];
#pragma unroll
    for (int k = 0; k < kProbes; ++k) {
      const uint64_t group = min(before + (uint64_t(k * kWarp + lane_index()) << bits), last);
      positions[k] = (uint64_t(offsets[group]) << kFractionBits) + group * plan.group_room;
    }
    int begun = 0;
#pragma unroll
    for (const uint64_t position : positions)
      begun += __popc(__ballot_sync(kFullWarp, position < edge));
    before = min(before + (uint64_t(max(begun - 1, 0)) << bits), last);
  }
  return {int64_t(before + 1), offsets[before + 1], offsets[before]};
}

// How many of the next `most` entries in `direction` share the key of `entry`. The whole warp
// searches, in steps that grow until one passes the group's end, and then shrink.
__device__ __forceinline__ int64_t reach_of_key(const KeyGroups& keys, int64_t entry, int direction,
                                                int64_t most) {
  int64_t reach = 0;
#pragma unroll 1
  for (int bits = 0; bits >= 0;) {
    const int64_t probe = reach + (int64_t{lane_index() + 1} << bits);
    const unsigned others = __ballot_sync(
        kFullWarp, probe > most || keys.compare(entry, entry + direction * probe) != 0);
    reach += int64_t{others == 0 ? kWarp : __ffs(others) - 1} << bits;
    bits += others == 0 ? kWarpBits : -kWarpBits;
  }
  return reach;
}

__device__ __forceinline__ TileEdge edge_in_keys(const TilePlan& plan, unsigned tile) {
  if (tile == 0) return {};
  const int64_t last = smaller(plan.entry_at(tile, 0), plan.entries) - 1;
  int64_t reaches[2];
#pragma unroll 1
  for (int back = 0; back < 2; ++back) {
    const int64_t reach =
        reach_of_key(plan.keys, last, back ? -1 : 1, back ? last : plan.entries - 1 - last);
    back ? reaches[1] = reach : reaches[0] = reach;
  }
  return {0, last + 1 + reaches[0], last - reaches[1]};
}

// The whole warp must call this.
template <bool kMayHaveKeys = true>
__device__ __forceinline__ TileEdge find_edge(const TilePlan& plan, unsigned problem,
                                              unsigned tile) {
  TileEdge edge = !kMayHaveKeys || plan.has_offsets()
                      ? edge_in_offsets(plan, offsets_of(plan, problem), tile)
                      : edge_in_keys(plan, tile);
  edge.is_valid = 0 <= edge.previous && edge.previous <= edge.begin && edge.begin <= plan.entries &&
                  (tile > 0 || edge.begin == 0) &&
                  (tile < plan.tiles || edge.begin == plan.entries);
  edge.spills = edge.begin > plan.entry_at(tile, edge.group) + plan.overhang;
  const int64_t group = larger(edge.group - 1, 0);
  const bool enters = edge.is_valid && tile > 0;
  edge.is_first = enters && edge.previous >= plan.entry_at(tile - int64_t{1}, group);
  // Even in malformed offsets its piece must have entries, or its block would miss the barrier.
  edge.is_long = enters && edge.begin - edge.previous > plan.most_whole_entries &&
                 edge.previous < plan.entry_at(tile, group) &&
                 plan.entry_at(tile, group) < edge.begin;
  edge.waits = edge.begin - edge.previous <= plan.most_waiting_entries;
  edge.piece_bits = edge.waits ? 0 : plan.piece_bits;
  edge.begins_piece = edge.is_long ? edge.is_first || tile % (1U << edge.piece_bits) == 0
                                   : edge.is_first && edge.spills;
  return edge;
}

// A search waits for memory several times. Meanwhile, one thread has the tile's likely share
// brought to L2.
__device__ __forceinline__ void prefetch_tile(const TilePlan& plan, unsigned tile) {
  const auto share_of = [&](const void* data, unsigned each, int64_t all, int bytes) {
    const int64_t begin = uint64_t{tile} * each >> kFractionBits;
    prefetch_run(static_cast<const char*>(data) + begin * bytes,
                 smaller((each >> kFractionBits) + 1, all - begin) * bytes);
  };
  const unsigned entries = plan.mean_entries;
  if (plan.has_offsets())
    share_of(plan.offsets.data, plan.mean_groups, plan.groups, plan.offsets.wide ? 8 : 4);
#pragma unroll 1
  for (int d = 0; d < plan.keys.dims; ++d) {
    const IndexArray keys = plan.keys.keys.from(d * plan.keys.dim_stride);
    share_of(keys.data, entries, plan.entries, keys.wide ? 8 : 4);
  }
  if (plan.a.unit == 0) share_of(plan.a.data, entries, plan.entries, plan.a.along);
  if (plan.b.unit == 0) share_of(plan.b.data, entries, plan.entries, plan.b.along);
}

}  // namespace gradops::cuda
