// The segment engine's kernel. tile_plan.h says how its blocks share the work.
#pragma once

#include "cuda/segment/entering_group.cuh"

namespace gradops::cuda {

static __shared__ TileEdge edges[2];
static __shared__ ClassCounts counts;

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
  __device__ __forceinline__ Tile(const TilePlan& plan, TileCopies& copies, V* scratch)
      : plan_(plan), copies_(copies), scratch_(scratch) {}

  // `tile` is numbered through the tiles of all problems.
  __device__ __forceinline__ void move_to(unsigned tile) const {
    const unsigned warp = warp_index(), problem = TilePlace::problem_of(plan_, tile),
                   index = tile - problem * plan_.tiles;
    if (warp < 2 && plan_.finds_own_edges()) {
      const TileEdge edge = find_edge<kMayHaveKeys>(plan_, problem, index + warp);
      if (lane_index() == 0) edges[warp] = edge;
    } else if (threadIdx.x < 2) {
      wait_for_previous_kernel();
      edges[threadIdx.x] = plan_.edges[tile + problem + threadIdx.x];
    } else if (warp == 2) {
      if (lane_index() < kClasses) counts.found[lane_index()] = 0;
      if (lane_index() == 0) place.move_to(plan_, problem, index);
    } else if (threadIdx.x == kTileThreads - 1 && plan_.finds_own_edges() && plan_.problems == 1) {
      prefetch_tile(plan_, index);
    }
    __syncthreads();
  }

  __device__ __forceinline__ void take_whole_groups() {
    if (take_groups_between(edges[0], edges[1])) return;
    GRADOPS_DEVICE_ASSERT(!plan_.has_offsets(),
                          "offsets must rise from 0 to the number of entries");
    GRADOPS_DEVICE_ASSERT(plan_.has_offsets(),
                          "indices must be in range and, if marked coalesced, sorted");
  }

 private:
  // False, in the whole block and with nothing written, if the indices are malformed.
  __device__ __forceinline__ bool take_groups_between(const TileEdge& from, const TileEdge& to) {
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
    // Made again from shared memory, so that the formulas have its registers meanwhile.
    if constexpr (F::kMaps) Window(plan_, from.begin, length).store(copies_);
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

  const TilePlan& plan_;
  TileCopies& copies_;
  V* const scratch_;
};

// The whole groups come first, because code that lies far into a kernel waits longer for its
// instructions. Behind the entering group's code, they are up to a tenth slower.
template <class F, class T, int W>
__global__ void __launch_bounds__(kTileThreads, sizeof(T) == 8 ? kTileBlocks * 2 / 3 : kTileBlocks)
    tiles_kernel(const __grid_constant__ TilePlan plan) {
  __shared__ typename F::Value scratch[W * kTileThreads];
  TileCopies copies;
  Tile<F, T, W> tile(plan, copies, scratch);
  EnteringGroup<F, T, W> entering(plan, copies, scratch);
  const bool is_finishing = F::kReduces && plan.stage == TileStage::kFinishing;
  is_finishing ? wait_for_previous_kernel() : let_next_kernel_start();
#pragma unroll 1
  for (unsigned own = blockIdx.x;; own += gridDim.x) {
    if (is_finishing && own >= plan.unfinished[0]) return;
    tile.move_to(is_finishing ? plan.unfinished[1 + own] : own);
    if (!is_finishing) {
      entering.announce(edges[0]);
      tile.take_whole_groups();
      entering.forget_totals();
    }
    entering.take(edges[0], is_finishing);
    if (!is_finishing) return;
  }
}

template <class F, class T>
void run_tiles_of(const SegmentView& view, Context& context) {
  constexpr int kPair = most_heads_per_lane(sizeof(T), F::kMaps);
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
