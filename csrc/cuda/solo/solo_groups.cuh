// How a solo tile learns where its groups begin, and how far the two at its ends reach.
#pragma once

#include "cuda/common/team.cuh"
#include "cuda/segment/key_starts.cuh"
#include "cuda/solo/solo_plan.h"

namespace gradops::cuda {

struct alignas(8) EntryRange {
  int begin, end;
};

// Whatever the indices hold, nothing is read or written out of bounds. The whole block must call
// every method.
template <bool kLean>
class TileGroups {
 public:
  // `starts` has a byte for each of the tile's entries, and `edges` has room for two. Both are in
  // shared memory.
  __device__ __forceinline__ TileGroups(const SoloPlan& plan, uint8_t* starts, EntryRange* edges)
      : plan_(plan), starts_(starts), edges_(edges) {
    tile_.begin = blockIdx.x * plan.tile_entries;
    tile_.end = min(tile_.begin + plan.tile_entries, plan.entries);
  }

  __device__ __forceinline__ void find() const {
    if (kLean || plan_.offsets.data != nullptr) {
      plan_.offsets.wide ? search_offsets<int64_t>() : search_offsets<int32_t>();
    } else {
      plan_.keys.keys.wide ? mark_keys<int64_t>() : mark_keys<int32_t>();
      if (warp_index() < 2) follow_edge_key(warp_index());
    }
    __syncthreads();
  }

  __device__ __forceinline__ int first_entry() const { return tile_.begin; }

  // Bit k says that the chunk's entry k begins a group. The padding after the last entry is a group
  // too, or it would count towards a maximum.
  __device__ __forceinline__ uint32_t starts_of(int chunk) const {
    const unsigned left = tile_.end - tile_.begin - chunk * kSoloChunk;
    uint32_t starts = left < kSoloChunk ? 1U << left : 0;
#pragma unroll
    for (int k = 0; k < kSoloChunk; k += sizeof(uint2)) {
      const uint2 bytes = *reinterpret_cast<const uint2*>(starts_ + chunk * kSoloChunk + k);
      // The multiplication moves the bytes into neighbouring bits.
      starts |= (bytes.x | bytes.y << 4) * 0x01020408U >> 24 << k;
    }
    return starts;
  }

  // The group of the tile's first entry (side 0), or of its last (side 1).
  __device__ __forceinline__ EntryRange edge_group(int side) const {
    const EntryRange group = edges_[side];
    return {max(group.begin, 0), min(group.end, plan_.entries)};
  }

 private:
  // In two steps, since each waits for memory: evenly spaced probes, and then all groups between
  // the two that enclose the tile.
  template <class Index>
  __device__ __forceinline__ void search_offsets() const {
    const auto* offsets = static_cast<const Index*>(plan_.offsets.data);
    const int thread = threadIdx.x;
    int probe = INT32_MAX;
    if (thread < kSoloProbes) probe = offsets[min(thread * plan_.probe_step, plan_.groups)];
    if (kLean || thread * kSoloChunk < plan_.tile_entries)
      reinterpret_cast<Access<kSoloChunk>*>(starts_)[thread] = {};
    if (thread < 2) edges_[thread] = tile_;
    check_share(offsets);
    const int begun = __syncthreads_count(probe <= tile_.begin),
              not_past = __syncthreads_count(probe < tile_.end);
    const EntryRange near{max(begun - 1, 0) * plan_.probe_step,
                          min(not_past * plan_.probe_step, plan_.groups)};
    for_each_group(offsets, near, [&](int begin, int end) {
      const unsigned place = static_cast<unsigned>(begin) - tile_.begin;
      if (place < plan_.tile_entries & begin < end) starts_[place] = 1;
      if (begin <= tile_.begin & tile_.begin < end) edges_[0] = {begin, end};
      if (begin < tile_.end & tile_.end <= end) edges_[1] = {begin, end};
    });
  }

  // A search of malformed offsets may pass some by, so each tile checks a fixed share. That also
  // brings them to L2 in time for the search's second step.
  template <class Index>
  __device__ __forceinline__ void check_share(const Index* offsets) const {
    const int share = blockIdx.x * plan_.checked_groups;
    const bool at_end = threadIdx.x == 1;
    Index outermost = 0;
    if (threadIdx.x < 2) outermost = offsets[at_end ? plan_.groups : 0];
    bool valid = true;
    for_each_group(offsets, {share, min(share + plan_.checked_groups, plan_.groups)},
                   [&](Index begin, Index end) { valid &= begin <= end; });
    GRADOPS_DEVICE_ASSERT(valid && outermost == (at_end ? plan_.entries : 0),
                          "offsets must rise from 0 to the number of entries");
  }

  // A warp takes runs of consecutive groups, so that one with none has nothing to do.
  template <class Index, class Visitor>
  static __device__ __forceinline__ void for_each_group(const Index* offsets, EntryRange groups,
                                                        Visitor visit) {
    constexpr int kInFlight = 4;
#pragma unroll 1
    for (int first = groups.begin + warp_index() * kInFlight * kWarp + lane_index();
         first < groups.end; first += kInFlight * blockDim.x) {
      const Index* own = offsets + first;
      Index bounds[kInFlight][2] = {};
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (k * kWarp < groups.end - first)
          bounds[k][0] = own[k * kWarp], bounds[k][1] = own[k * kWarp + 1];
      }
#pragma unroll
      for (const auto& [begin, end] : bounds) visit(begin, end);
    }
  }

  template <class Index>
  __device__ __forceinline__ void mark_keys() const {
    constexpr int kInFlight = 4;
    const int threads = blockDim.x;
#pragma unroll 1
    for (int first = threadIdx.x; first < plan_.tile_entries; first += kInFlight * threads) {
      const int entry = tile_.begin + first;
      const unsigned found = starts_among_keys<Index, kInFlight>(plan_.keys, [&](int k, int back) {
        return max(min(entry + k * threads - back, tile_.end - 1), 0);
      });
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (first + k * threads < plan_.tile_entries)
          starts_[first + k * threads] = (found >> k & 1) | (entry + k == 0 ? 1 : 0);
      }
    }
  }

  // One warp finds both ends of the run of equal keys at an end of the tile, with half of its lanes
  // for each. Their steps grow until one passes the end, and then shrink.
  __device__ __forceinline__ void follow_edge_key(int side) const {
    constexpr int kHalf = kWarp / 2;
    const int half = lane_index() / kHalf, rank = lane_index() % kHalf, way = 2 * half - 1;
    const int origin = side == 0 ? tile_.begin : tile_.end - 1;
    int reached = origin, step = kHalf;
    bool grows = true;
#pragma unroll 1
    while (__any_sync(kFullWarp, step > 0)) {
      const int64_t entry = reached + int64_t{way} * (rank + 1) * step;
      const bool same =
          entry >= 0 && entry < plan_.entries && plan_.keys.compare(entry, origin) == 0;
      const int steps = __ffs(~(__ballot_sync(kFullWarp, same) >> half * kHalf) | 1U << kHalf) - 1;
      reached += way * steps * step;
      grows &= steps == kHalf;
      step = grows ? step * kHalf : step / kHalf;
    }
    if (rank == 0) (half == 0 ? edges_[side].begin : edges_[side].end) = reached + half;
  }

  const SoloPlan& plan_;
  uint8_t* const starts_;
  EntryRange* const edges_;
  EntryRange tile_;
  int probe_ = INT32_MAX;
};

}  // namespace gradops::cuda
