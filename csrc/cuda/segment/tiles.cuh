// The segment engine's kernel. tile_plan.h says how its blocks share the work.
#pragma once

#include "core/slice/registry.h"
#include "cuda/common/grid_barrier.cuh"
#include "cuda/segment/group_team.cuh"

namespace gradops::cuda {

// The whole block must call every method.
template <class F, class T, int W>
class Tile {
  using V = typename F::Value;
  using Window = TileWindow<T, F::kInputs>;
  using Members = GroupTeam<F, T, W>;
  using Groups = TileGroups<!F::kMaps>;
  // Per-group operands need the groups' numbers, which only offsets give.
  static constexpr bool kMayHaveKeys = F::kPerSlice == 0;

 public:
  __device__ __forceinline__ Tile(const TilePlan& plan, V* scratch)
      : plan_(plan), scratch_(scratch) {}

  // The merged partials of the last long group that this block has finished a piece of.
  struct Totals {
    int64_t group_end;  // among the entries of all problems
    Partial<F> partials[W];
  };

  // Does the tile's work, and returns whether a piece of a long group is left for `finish`.
  __device__ __forceinline__ bool take(GridBarrier& pieces_reduced) {
    __shared__ TileEdge edges[2];
    __shared__ ClassCounts counts;
    const unsigned warp = warp_index(), problem = TilePlace::problem_of(plan_, blockIdx.x),
                   index = blockIdx.x - problem * plan_.tiles;
    if (warp < 2 && plan_.finds_own_edges()) {
      const TileEdge edge = find_edge<kMayHaveKeys>(plan_, problem, index + warp);
      if (lane_index() == 0) edges[warp] = edge;
      if (threadIdx.x == 0 && plan_.edges != nullptr) plan_.edges[blockIdx.x + problem] = edge;
    } else if (threadIdx.x < 2) {
      wait_for_previous_kernel();
      edges[threadIdx.x] = plan_.edges[blockIdx.x + problem + threadIdx.x];
    } else if (warp == 2) {
      if (lane_index() < kClasses) counts.found[lane_index()] = 0;
      if (lane_index() == 0) place.move_to(plan_, problem, index);
    } else if (threadIdx.x == kTileThreads - 1 &&
               (plan_.finds_own_edges() || !plan_.has_offsets()) && plan_.problems == 1) {
      prefetch_tile(plan_, index);
    }
    __syncthreads();
    if (edges[0].begins_piece) take_entering_group(edges[0]);
    if (F::kReduces && plan_.stage == TileStage::kAllAtOnce) pieces_reduced.arrive();
    const bool valid = take_whole_groups(edges[0], edges[1], counts);
    if (!valid) {
      GRADOPS_DEVICE_ASSERT(!plan_.has_offsets(),
                            "offsets must rise from 0 to the number of entries");
      GRADOPS_DEVICE_ASSERT(plan_.has_offsets(),
                            "indices must be in range and, if marked coalesced, sorted");
    }
    return valid && edges[0].is_long && (F::kMaps || edges[0].is_first);
  }

  // Maps the piece of the long group that enters a tile, or concludes the group if nothing is
  // mapped.
  __device__ __forceinline__ void finish(unsigned tile, Totals& known) {
    const unsigned problem = TilePlace::problem_of(plan_, tile);
    const TileEdge edge = plan_.edges[tile + problem];
    copies_.release();
    if (threadIdx.x == 0) place.move_to(plan_, problem, tile - problem * plan_.tiles);
    __syncthreads();
    const auto [begin, end] = piece_of(edge, place.index + 1);
    if (F::kMaps && threadIdx.x == 0) Window(plan_, begin, end - begin).prefetch();
    Members block = block_team(group_before(edge));
    const int64_t group_end = problem * plan_.entries + edge.begin;
    if (group_end != known.group_end) gather(edge, block);
#pragma unroll
    for (int w = 0; w < W; ++w) {
      if (group_end != known.group_end) known.partials[w] = block.partials[w];
      block.partials[w] = known.partials[w];
    }
    known.group_end = group_end;
    block.conclude(edge.begin - edge.previous);
    if constexpr (F::kMaps) take_windows<false>(block, begin, end, [] { return true; });
  }

 private:
  struct Piece {
    int64_t begin, end;
  };
  struct alignas(sizeof(Partial<F>) * W) Slot {
    Partial<F> partials[W];
  };

  __device__ __forceinline__ Members block_team(int64_t group) const {
    Members block(plan_, bits_for(kTileThreads) - plan_.across_bits);
    block.begin(group);
    return block;
  }

  // False, in the whole block and with nothing written, if the indices are malformed.
  __device__ __forceinline__ bool take_whole_groups(const TileEdge& from, const TileEdge& to,
                                                    ClassCounts& counts) {
    const bool spills = to.spills && to.begin > from.begin;
    const uint64_t length = (spills ? to.previous : to.begin) - from.begin;
    const int64_t first_key = plan_.entry_at(place.index, 0);
    const uint64_t most = plan_.has_offsets()
                              ? to.group - from.group - spills
                              : smaller(plan_.tile_entries, plan_.entries - first_key);
    if (!from.is_valid || !to.is_valid || length > plan_.window_entries ||
        most > plan_.shared_bytes)
      return false;
    if (most == 0) return length == 0;
    const Window window(plan_, from.begin, length);
    if (window.bytes() + Groups::bytes(most, length) > plan_.shared_bytes) return false;
    window.load(copies_);
    const Groups groups(plan_, counts, window.end(), most, length);
    const bool valid =
        !kMayHaveKeys || plan_.has_offsets()
            ? groups.read_offsets(offsets_of(plan_, place.problem).from(from.group), from.begin)
            : groups.read_keys(first_key, from.begin);
    if (copies_.wait(!valid)) return false;
    take_classes(window, groups, from.group);
    if constexpr (F::kMaps) window.store(copies_);
    return true;
  }

  // From the longest class to the shortest. In a round, each team of a warp takes one group, and
  // the warps take turns at the rounds.
  __device__ __forceinline__ void take_classes(const Window& window, const Groups& groups,
                                               int64_t first_group) const {
    unsigned turn = warp_index();
#pragma unroll 1
    for (unsigned left = groups.classes(); left != 0;) {
      const int size_class = 31 - __clz(left);
      left ^= 1U << size_class;
      const ClassQueue queue = groups.queue(size_class);
      const bool is_looped = size_class >= plan_.warp_class,
                 by_block = size_class > plan_.warp_class;
      const int lane_bits =
          is_looped ? kWarpBits
                    : plan_.across_bits + max(size_class + kLeastHeldBits - kMostHeldBits, 0);
      const int teams = kWarp >> lane_bits, first = by_block ? 0 : turn % kTileWarps * teams;
      if (!by_block) turn -= (queue.count + teams - 1) >> (kWarpBits - lane_bits);
      if (first >= queue.count) continue;
      Members team(plan_, (by_block ? bits_for(kTileThreads) : lane_bits) - plan_.across_bits);
      const auto for_each_round = [&](auto take) {
        const int own = lane_index() >> lane_bits;
#pragma unroll 1
        for (int rank = first; rank < queue.count; rank += by_block ? 1 : kTileWarps * teams) {
          const int group = queue[min(rank + own, queue.count - 1)], length = groups.length(group);
          team.begin(first_group + group, rank + own < queue.count);
          take(team.entries(window, groups.start(group), length), length);
        }
      };
      if (is_looped) {
        for_each_round(
            [&](LaneEntries lane, int length) { team.take_looped(lane, length, scratch_); });
      } else if (size_class == 0) {
        for_each_round(
            [&](LaneEntries lane, int length) { team.template take_held<4>(lane, length); });
      } else if (size_class == 1) {
        for_each_round(
            [&](LaneEntries lane, int length) { team.template take_held<8>(lane, length); });
      } else {
        for_each_round(
            [&](LaneEntries lane, int length) { team.template take_held<16>(lane, length); });
      }
    }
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

  // A problem has a slot for each tile, where a group's first piece may begin, and then one for
  // each later piece.
  __device__ __forceinline__ Slot* slots(int column) const {
    return static_cast<Slot*>(plan_.slots) +
           (uint64_t{place.problem} * plan_.tiles * 2 << plan_.across_bits) + column;
  }
  __device__ __forceinline__ uint64_t slot_of(unsigned tile, bool is_first) const {
    return uint64_t{is_first ? tile : plan_.tiles + (tile >> plan_.piece_bits)}
           << plan_.across_bits;
  }

  __device__ __forceinline__ void take_entering_group(const TileEdge& edge) {
    const unsigned end_tile = ((place.index >> plan_.piece_bits) + 1) << plan_.piece_bits;
    const auto [begin, end] = piece_of(edge, end_tile);
    Members block = block_team(group_before(edge));
    if constexpr (!F::kReduces) block.conclude(edge.begin - edge.previous);
    take_windows<F::kReduces>(block, begin, end, [&] {
      if constexpr (F::kReduces) {
        block.merge(scratch_);
        if (!edge.is_long) block.conclude(edge.begin - edge.previous);
        if (edge.is_long && block.team().rank == 0) {
          Slot& slot = slots(block.team().leader)[slot_of(place.index, edge.is_first)];
#pragma unroll
          for (int w = 0; w < W; ++w) slot.partials[w] = block.partials[w];
        }
      }
      return F::kMaps && !edge.is_long;
    });
    copies_.release();
  }

  // Merges the partials of the group's pieces.
  __device__ __forceinline__ void gather(const TileEdge& edge, Members& block) const {
    constexpr int kAtOnce = sizeof(Slot) > 8 ? 4 : 8;
    const int64_t shift = plan_.shift(group_before(edge));
    const unsigned first = (edge.previous + shift) / plan_.tile_entries + 1,
                   last = (edge.begin - 1 + shift) / plan_.tile_entries;
    const int first_piece = first >> plan_.piece_bits, last_piece = last >> plan_.piece_bits;
    const Team& team = block.team();
    const Slot* const own = slots(team.leader);
#pragma unroll 1
    for (int piece = first_piece + team.rank; piece <= last_piece; piece += kAtOnce * team.size) {
      Slot found[kAtOnce];
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        const unsigned each = min(piece + k * team.size, last_piece);
        found[k] = own[each == first_piece ? slot_of(first, true)
                                           : slot_of(each << plan_.piece_bits, false)];
      }
#pragma unroll
      for (int i = 0; i < kAtOnce * W; ++i) {
        if (piece + i / W * team.size <= last_piece)
          block.partials[i % W].merge(found[i / W].partials[i % W]);
      }
    }
    block.merge(scratch_);
  }

  // Reduces the entries window by window, and calls `then_maps`. If that returns true, maps the
  // windows in reverse order, so that the last is still in shared memory and the others are in L2.
  template <bool kReduces, class Between>
  __device__ __forceinline__ void take_windows(Members& block, int64_t begin, int64_t end,
                                               Between then_maps) {
    const int size = plan_.window_entries;
    int64_t window_end = end;
    while (kReduces && window_end - begin > size) window_end -= size;
#pragma unroll 1
    for (bool maps = !kReduces; window_end > begin; window_end += maps ? -size : size) {
      const int count = smaller(window_end - begin, size);
      const Window window(plan_, window_end - count, count);
      copies_.release();
      window.load(copies_);
      if (kReduces && threadIdx.x == 0 && !maps && window_end < end)
        Window(plan_, window_end, size).prefetch();
      copies_.wait();
      const LaneEntries lane = block.entries(window, 0, count);
      if constexpr (kReduces) {
        if (!maps) block.reduce(lane);
        if (!maps && window_end == end && !(maps = then_maps())) return;
      }
      if constexpr (F::kMaps) {
        if (!maps) continue;
        block.map(lane);
        window.store(copies_);
      }
    }
  }

  const TilePlan& plan_;
  V* const scratch_;
  TileCopies copies_;
};

template <class F, class T, int W>
__global__ void __launch_bounds__(kTileThreads, sizeof(T) == 8 ? kTileBlocks * 2 / 3 : kTileBlocks)
    tiles_kernel(const __grid_constant__ TilePlan plan) {
  __shared__ typename F::Value scratch[W * kTileThreads];
  Tile<F, T, W> tile(plan, scratch);
  const bool is_finishing = F::kReduces && plan.stage == TileStage::kFinishing;
  if (is_finishing) {
    wait_for_previous_kernel();
  } else {
    let_next_kernel_start();
    GridBarrier pieces_reduced;
    if (!tile.take(pieces_reduced) || !F::kReduces) return;
    if (plan.stage == TileStage::kFirst) {
      if (threadIdx.x == 0) plan.unfinished[1 + atomicAdd(plan.unfinished, 1U)] = blockIdx.x;
      return;
    }
    pieces_reduced.wait();
  }
  if constexpr (F::kReduces) {
    typename Tile<F, T, W>::Totals known{};
    const unsigned count = is_finishing ? plan.unfinished[0] : gridDim.x;
#pragma unroll 1
    for (unsigned own = blockIdx.x; own < count; own += gridDim.x)
      tile.finish(is_finishing ? plan.unfinished[1 + own] : own, known);
  }
}

template <class F, class T>
void run_tiles_of(const SegmentView& view, Context& context) {
  constexpr int kPair = sizeof(T) == 2 ? 2 : 1;
  auto kernel = tiles_kernel<F, T, 1>;
  if (heads_per_lane(view.values) == 2) kernel = tiles_kernel<F, T, kPair>;
  launch_tiles(kernel, sizeof(Partial<F>), view, context);
}

template <class T>
void run_tiles(const SegmentView& view, Context& context) {
  with_formula<FormulaUse(kOnSegments | kOnGroups | kOnTiles), Math<T>>(
      view.values.formula,
      [&](auto formula) { run_tiles_of<decltype(formula), T>(view, context); });
}

}  // namespace gradops::cuda
