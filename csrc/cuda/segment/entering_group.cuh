// The spilled or long group that reaches into a tile from before it.
#pragma once

#include "cuda/common/grid_barrier.cuh"
#include "cuda/segment/group_team.cuh"

namespace gradops::cuda {

// The whole block must call every method.
template <class F, class T, int W>
class EnteringGroup {
  using V = typename F::Value;
  using Window = TileWindow<T, F::kInputs>;
  using Members = GroupTeam<F, T, W>;

 public:
  __device__ __forceinline__ EnteringGroup(const TilePlan& plan, TileCopies& copies, V* scratch)
      : plan_(plan), copies_(copies), scratch_(scratch) {}

  // A block without a piece arrives at the grid's barrier before its other work.
  __device__ __forceinline__ void announce(const TileEdge& edge) const {
    if (F::kReduces && plan_.stage == TileStage::kAllAtOnce && !edge.is_long)
      arrive_at_grid_barrier(false);
  }

  __device__ __forceinline__ void take(const TileEdge& edge, bool is_finishing) {
    const bool is_done = (is_finishing || edge.begins_piece) && take_windows(edge, is_finishing);
    if (!is_done && threadIdx.x == 0 && plan_.stage == TileStage::kFirst && is_to_finish(edge))
      plan_.unfinished[1 + atomicAdd(plan_.unfinished, 1U)] = blockIdx.x;
    if (is_finishing) copies_.release();
  }

  // Tells the compiler that the code before this call may have the totals' registers.
  __device__ __forceinline__ void forget_totals() { gathered_ = {}; }

 private:
  struct Piece {
    int64_t begin, end;
  };
  // The merged partials of a long group.
  struct Totals {
    int64_t group_end;  // among the entries of all problems
    Partial<F> partials[W];
  };
  struct Span {
    unsigned first, last;
  };
  struct alignas(sizeof(Partial<F>) * W) Slot {
    Partial<F> partials[W];
  };

  __device__ __forceinline__ Members block_team(int64_t group) const {
    Members block(plan_, bits_for(kTileThreads) - plan_.across_bits);
    block.begin(group);
    return block;
  }

  static __device__ __forceinline__ int64_t group_before(const TileEdge& edge) {
    return larger(edge.group - 1, 0);
  }
  // The entries of the group before `edge`, up to the first edge of `end_tile`. A group's first
  // piece reaches back to the group's beginning.
  __device__ __forceinline__ Piece piece_of(const TileEdge& edge, unsigned end_tile) const {
    return {edge.is_first ? edge.previous : plan_.entry_at(place.index, group_before(edge)),
            edge.is_long ? smaller(edge.begin, plan_.entry_at(end_tile, group_before(edge)))
                         : edge.begin};
  }

  // The tiles whose first edges lie within the long group before `edge`.
  __device__ __forceinline__ Span tiles_of(const TileEdge& edge) const {
    const int64_t shift = plan_.shift(group_before(edge));
    return {unsigned((edge.previous + shift) / plan_.tile_entries + 1),
            unsigned((edge.begin - 1 + shift) / plan_.tile_entries)};
  }

  // A problem has a slot for each tile. Pieces of several tiles have a second set, so that their
  // slots are neighbours too. A group's first piece would share its slot there with another's last.
  __device__ __forceinline__ Slot* slots(int column) const {
    return static_cast<Slot*>(plan_.slots) +
           (uint64_t{place.problem} * plan_.tiles * 2 << plan_.across_bits) + column;
  }
  __device__ __forceinline__ uint64_t slot_of(unsigned tile, int piece_bits, bool is_first) const {
    return uint64_t{is_first || piece_bits == 0 ? tile : plan_.tiles + (tile >> piece_bits)}
           << plan_.across_bits;
  }

  // Each piece of a long group is mapped. Where nothing is, the first concludes the group.
  static __device__ __forceinline__ bool is_to_finish(const TileEdge& edge) {
    return edge.is_long && (F::kMaps || edge.is_first);
  }

  // Publishes the block's partials, and returns whether those of all the pieces can be gathered.
  __device__ __forceinline__ bool share_piece(const TileEdge& edge, const Members& block) const {
    if (block.team().rank == 0) {
      Slot& slot = slots(block.team().leader)[slot_of(place.index, edge.piece_bits, edge.is_first)];
#pragma unroll
      for (int w = 0; w < W; ++w) slot.partials[w] = block.partials[w];
    }
    if (plan_.stage == TileStage::kAllAtOnce) {
      arrive_at_grid_barrier(is_to_finish(edge));
      return is_to_finish(edge);
    }
    if (!F::kMaps || !edge.waits) return false;
    __syncthreads();
    bool has_all = false;
    if (threadIdx.x == 0) {
      const Span tiles = tiles_of(edge);
      unsigned* const reduced = plan_.reduced + place.problem * (plan_.tiles + 1) + tiles.first;
      __threadfence();
      atomicAdd(reduced, 1U);
      // CUDA does not promise that the other blocks start while this one runs, so it may give up.
#pragma unroll 1
      for (int polls = plan_.most_polls; polls > 0 && !has_all; --polls)
        has_all = load_relaxed(reduced) > tiles.last - tiles.first;
      __threadfence();
    }
    return __syncthreads_or(has_all);
  }

  // Merges the partials of the group's pieces.
  __device__ __forceinline__ void gather(const TileEdge& edge, Members& block) const {
    constexpr int kAtOnce = sizeof(Slot) > 8 ? 4 : 8;
    const Span tiles = tiles_of(edge);
    const int bits = edge.piece_bits;
    const int first_piece = tiles.first >> bits, last_piece = tiles.last >> bits;
    block.begin(group_before(edge));
    const Team& team = block.team();
    const Slot* const own = slots(team.leader);
#pragma unroll 1
    for (int piece = first_piece + team.rank; piece <= last_piece; piece += kAtOnce * team.size) {
      Slot found[kAtOnce];
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        const unsigned each = min(piece + k * team.size, last_piece);
        found[k] = own[each == first_piece ? slot_of(tiles.first, bits, true)
                                           : slot_of(each << bits, bits, false)];
      }
#pragma unroll
      for (int i = 0; i < kAtOnce * W; ++i) {
        if (piece + i / W * team.size <= last_piece)
          block.absorb(i % W, found[i / W].partials[i % W]);
      }
    }
    block.merge(scratch_);
  }

  // A finishing block often meets the same group again.
  __device__ __forceinline__ void gather_once(const TileEdge& edge, Members& block) {
    const int64_t group_end = place.problem * plan_.entries + edge.begin;
    if (group_end != gathered_.group_end) gather(edge, block);
#pragma unroll
    for (int w = 0; w < W; ++w) {
      if (group_end != gathered_.group_end) gathered_.partials[w] = block.partials[w];
      block.partials[w] = gathered_.partials[w];
    }
    gathered_.group_end = group_end;
  }

  // Reduces the group or its piece window by window, unless an earlier launch has. Then maps the
  // windows in reverse order, so that the last is still in shared memory. Returns false if it had
  // to stop in between.
  __device__ __forceinline__ bool take_windows(const TileEdge& edge, bool is_reduced) {
    const int bits = is_reduced ? 0 : edge.piece_bits, size = plan_.window_entries;
    const auto [begin, end] = piece_of(edge, ((place.index >> bits) + 1) << bits);
    Members block = block_team(group_before(edge));
    if constexpr (!F::kReduces) block.conclude(edge.begin - edge.previous);
    int64_t window_end = end;
    while (F::kReduces && !is_reduced && window_end - begin > size) window_end -= size;
#pragma unroll 1
    for (bool maps = !F::kReduces; window_end > begin; window_end += maps ? -size : size) {
      const int count = F::kMaps || !is_reduced ? smaller(window_end - begin, size) : 0;
      const Window window(plan_, window_end - count, count);
      copies_.release();
      window.load(copies_);
      if (F::kReduces && threadIdx.x == 0 && !maps && window_end < end)
        Window(plan_, window_end, size).prefetch();
      copies_.wait();
      const LaneEntries lane = block.entries(window, 0, count);
      if constexpr (F::kReduces) {
        if (!maps && !is_reduced) block.reduce(lane);
        if (!maps && window_end == end) {
          if (!is_reduced) block.merge(scratch_);
          if (edge.is_long && !is_reduced && !share_piece(edge, block)) return false;
          if (edge.is_long) gather_once(edge, block);
          block.conclude(edge.begin - edge.previous);
          maps = true;
        }
      }
      if (!maps) continue;
      if constexpr (F::kMaps) {
        block.map(lane);
        window.store(copies_);
      } else {
        break;
      }
    }
    return true;
  }

  const TilePlan& plan_;
  TileCopies& copies_;
  V* const scratch_;
  Totals gathered_ = {};
};

}  // namespace gradops::cuda
