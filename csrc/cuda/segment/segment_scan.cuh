// The segmented scan over the chunks of one warp's band.
#pragma once

#include "cuda/common/team.cuh"

namespace gradops::cuda {

// `State` is a HeadPartials. `lanes` neighbouring threads hold the same entries, for different
// heads. The whole warp must call every method.
template <class State>
class BandScan {
 public:
  // Of the groups that a chunk's leading and trailing pieces belong to.
  struct Totals {
    State first, last;
  };

  // Reduces the chunk, in which bit k of `starts` says that entry k begins a group.
  template <class Chunk>
  static __device__ __forceinline__ BandScan of(Chunk& chunk, uint32_t starts, int lanes) {
    State leading, trailing;
    chunk.reduce(leading, trailing);
    if ((starts & 1) != 0) leading = State::empty();
    return {leading, trailing, starts != 0, lanes};
  }

  // Takes a chunk up to its first start and from its last start on. Without one, each is all of it.
  __device__ __forceinline__ BandScan(State leading, State trailing, bool has_start, int lanes)
      : lanes_(lanes),
        start_lanes_(__ballot_sync(kFullWarp, has_start)),
        closed_(leading),
        open_(trailing) {
    // How far back the group that is open at the chunk's end reaches, in lanes.
    const unsigned so_far = start_lanes_ & (kFullWarp >> (31 - lane_index()));
    const int reach = chunk_lane() - (max(31 - __clz(so_far), 0) & -lanes);
    const auto from_below = [&](int distance) {
      return open_.shuffled([=](auto x) { return __shfl_up_sync(kFullWarp, x, distance); });
    };
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      if (distance < lanes) continue;
      const State below = from_below(distance);
      if (distance <= reach) open_.merge(below);
    }
    const State before = from_below(lanes & (kWarp - 1));
    if (chunk_lane() > 0) closed_.merge(before);
  }

  // Writes, for each head, the band up to its first start and from its last start on.
  __device__ __forceinline__ void summarize(State* leading, State* trailing,
                                            bool& has_start) const {
    const bool is_last = chunk_lane() + lanes_ == kWarp;
    if (is_last) trailing[column()] = open_;
    if (start_lanes_ == 0 ? is_last : has_first_start()) leading[column()] = closed_;
    if (lane_index() == 0) has_start = start_lanes_ != 0;
  }

  // Takes the totals of the groups that are open at the band's two ends.
  __device__ __forceinline__ Totals totals(State before, State after) const {
    const State first = has_first_start() ? before : closed_;
    const unsigned later = start_lanes_ & (~1U << (lane_index() | (lanes_ - 1)));
    const State last = first.shuffled(
        [&](auto x) { return __shfl_sync(kFullWarp, x, __ffs(later) - 1 + column()); });
    return {first, later == 0 ? after : last};
  }

 private:
  __device__ __forceinline__ int column() const { return lane_index() & (lanes_ - 1); }
  __device__ __forceinline__ int chunk_lane() const { return lane_index() - column(); }
  __device__ __forceinline__ bool has_first_start() const {
    return __ffs(start_lanes_) - 1 == chunk_lane();
  }

  int lanes_;
  unsigned start_lanes_;
  // The band's part of the group that ends at the chunk's first start, or that runs through it, and
  // its part so far of the group that is open at the chunk's end.
  State closed_, open_;
};

}  // namespace gradops::cuda
