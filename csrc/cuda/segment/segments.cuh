// The segment kernel: a segmented scan over chunks, bands and tiles finds every group's total while
// the values stay in shared memory.
#pragma once

#include <algorithm>

#include "core/slice/registry.h"
#include "cuda/segment/segment_exchange.cuh"
#include "cuda/segment/segment_scan.cuh"

namespace gradops::cuda {

template <class F, class Shape>
struct SegmentMemory {
  using State = HeadPartials<F, Shape::kHeads>;
  static constexpr int kLanes = Shape::kOneHead ? 1 : kWarp;

  struct Buffers {
    alignas(16) typename Shape::Element of[F::kInputs][Band<Shape>::kBufferElements];
  };
  // What the warps tell each other.
  struct Summary {
    State leading[kSegmentWarps][kLanes];   // the band up to its first start
    State trailing[kSegmentWarps][kLanes];  // the band from its last start on
    alignas(4) bool has_start[kSegmentWarps];
  };

  Buffers inputs[kSegmentWarps];
  Summary summary;
};

template <class F, class Shape>
class SegmentTile {
  using Memory = SegmentMemory<F, Shape>;
  using State = typename Memory::State;

 public:
  __device__ __forceinline__ SegmentTile(const SegmentPlan& plan, SegmentItem item)
      : plan_(plan),
        item_(item),
        band_(plan, item),
        inputs_(*pinned_shared(&shared_memory<Memory>()->inputs[warp_index()])),
        summary_(*pinned_shared(&shared_memory<Memory>()->summary)) {}

  __device__ __forceinline__ void process() const {
    band_.stage(plan_.view.a, inputs_.of[0]);
    if constexpr (F::kInputs == 2) band_.stage(plan_.view.b, inputs_.of[1]);
    wait_for_previous_kernel();
    const uint32_t* words = plan_.boundaries.starts + (first_entry() >> 5);
    const TileSpan entering = plan_.boundaries.crossings[item_.tile],
                   leaving = plan_.boundaries.crossings[item_.tile + 1];
    const uint32_t starts =
        __funnelshift_r(words[0], words[1], first_entry()) & ((1U << Shape::kEntries) - 1);
    wait_for_copies();
    __syncwarp();

    // Spare lanes repeat the sheet's last heads, and write nothing.
    const int head = column() * Shape::kHeads;
    const int offset =
        band_.phase + chunk_entry() * band_.pitch() + min(head, band_.heads() - Shape::kHeads);
    Chunk<F, Shape> chunk(inputs_.of[0] + offset, inputs_.of[F::kInputs - 1] + offset,
                          band_.pitch(), starts);
    const int warp = warp_index();
    const auto scan = BandScan<State>::of(chunk, starts, lanes());
    scan.summarize(summary_.leading[warp], summary_.trailing[warp], summary_.has_start[warp]);
    __syncthreads();
    State before, after;
    if (!find_edge_totals(entering, leaving, before, after)) return;

    const auto [first, last] = scan.totals(before, after);
    if (head < band_.heads()) chunk.map(first, last, plan_.view.options);
    __syncwarp();
    band_.unstage(inputs_.of[0]);
  }

 private:
  __device__ __forceinline__ int lanes() const { return Shape::kOneHead ? 1 : plan_.lanes; }
  __device__ __forceinline__ int column() const { return lane_index() & (lanes() - 1); }
  __device__ __forceinline__ int chunk_entry() const {
    return (Shape::kOneHead ? lane_index() : lane_index() >> plan_.lane_bits) * Shape::kEntries;
  }
  __device__ __forceinline__ uint64_t first_entry() const {
    const unsigned band = item_.tile * kSegmentWarps + warp_index();
    return uint64_t{band} * static_cast<unsigned>(plan_.band_entries) +
           static_cast<unsigned>(chunk_entry());
  }

  // The tile's part of the group that is open where band `edge` begins.
  struct EdgeGroup {
    State part;
    bool reaches_start, reaches_end;  // of the tile
  };

  __device__ __forceinline__ EdgeGroup group_at(int edge, unsigned start_warps) const {
    const int first = 31 - __clz(start_warps & ((1U << edge) - 1));
    const int last = __ffs((start_warps | 1U << kSegmentWarps) & (~0U << edge)) - 1;
    State part = (first < 0 ? summary_.leading[0] : summary_.trailing[first])[column()];
#pragma unroll
    for (int warp = 1; warp < kSegmentWarps; ++warp) {
      if (warp > first && warp <= last) part.merge(summary_.leading[warp][column()]);
    }
    return {part, first < 0, last == kSegmentWarps};
  }

  // The totals of the groups that are open at the band's two ends. False if the tile must be
  // revisited.
  __device__ __forceinline__ bool find_edge_totals(TileSpan entering, TileSpan leaving,
                                                   State& before, State& after) const {
    // The multiplication moves the four bools into four neighbouring bits.
    const unsigned start_warps =
        *reinterpret_cast<const uint32_t*>(summary_.has_start) * 0x01020408U >> 24;
    const int warp = warp_index();
    const EdgeGroup left = group_at(warp, start_warps), right = group_at(warp + 1, start_warps);
    const Exchange<F, Shape::kHeads> exchange(plan_, item_, lanes());
    if (!plan_.revisiting) {
      if (warp == 0 && entering.last != 0) exchange.publish(item_.tile, kEntering, left.part);
      if (warp == kSegmentWarps - 1 && leaving.last != 0 && leaving.first == item_.tile)
        exchange.publish(item_.tile, kLeaving, right.part);
      const bool enters_long = plan_.boundaries.is_long(entering);
      if (enters_long || plan_.boundaries.is_long(leaving)) {
        if (enters_long && warp == 0) exchange.total_up(entering);
        return false;
      }
    }
    before = left.part, after = right.part;
    const bool one_group = (start_warps >> warp & 1) == 0;
#pragma unroll 1
    for (int side = one_group ? 1 : 0; side < 2; ++side) {
      const bool enters =
          (side == 0 ? left.reaches_start : right.reaches_start) && entering.last != 0;
      const bool leaves = (side == 0 ? left.reaches_end : right.reaches_end) && leaving.last != 0;
      if (!enters && !leaves) continue;
      const TileSpan span{enters ? entering.first : leaving.first,
                          enters ? entering.last : leaving.last};
      State total;
      if (!exchange.await_total(span, total)) {
        exchange.ask_for_revisit();
        return false;
      }
      if (side == 0) {
        before = total;
      } else {
        after = total;
      }
    }
    return true;
  }

  const SegmentPlan& plan_;
  const SegmentItem item_;
  const Band<Shape> band_;
  typename Memory::Buffers& inputs_;
  typename Memory::Summary& summary_;
};

// Blocks that should fit on a multiprocessor, which sets the compiler's budget of registers.
template <class F, class Shape>
constexpr int kSegmentBlocks = sizeof(typename F::Value) == 8 ? 4
                               : Partial<F>::kTracksMax       ? 6 - Shape::kHeads
                               : Shape::kOneHead              ? 8
                                                              : 8 - Shape::kHeads;

// The first launch has a block for each tile. The second has few, which share the revisits.
template <class F, class Shape>
__global__ void __launch_bounds__(kSegmentThreads, kSegmentBlocks<F, Shape>)
    segments_kernel(const __grid_constant__ SegmentPlan plan) {
  let_next_kernel_start();
  unsigned tiles = plan.boundaries.tiles;
  if (plan.revisiting) {
    wait_for_previous_kernel();
    tiles = *plan.boundaries.revisit_count;
  }
  for (unsigned index = blockIdx.x; index < plan.problems * tiles; index += gridDim.x) {
    SegmentItem item{Shape::kAligned ? 0 : index / tiles,
                     static_cast<int>(Shape::kAligned ? index : index % tiles)};
    if (plan.revisiting) item.tile = plan.boundaries.revisits[item.tile];
    SegmentTile<F, Shape>(plan, item).process();
    if (!plan.revisiting) return;
    __syncthreads();
  }
}

template <class F, class Shape>
void run_segment_shape(const SegmentView& view, Context& context) {
  static_assert(sizeof(SegmentMemory<F, Shape>) <= kLeastSharedBytes);
  constexpr int kPartialBytes = Slots<F>::bytes(1, 1);
  SegmentPlan plan = prepare_segments(view, Shape::kEntries, Shape::kHeads, kPartialBytes, context);
  Grid grid{int64_t{plan.problems} * plan.boundaries.tiles, kSegmentThreads,
            sizeof(SegmentMemory<F, Shape>), true};
  launch(segments_kernel<F, Shape>, grid, context, plan);
  if (plan.boundaries.tiles > 1) {
    plan.revisiting = true;
    grid.blocks =
        smaller(grid.blocks, std::min(kSegmentBlocks<F, Shape>, 6) * context.multiprocessors);
    launch(segments_kernel<F, Shape>, grid, context, plan);
  }
  if (segment_trace.on) trace_segments(plan, Shape::kBandKind, context);
}

template <class T>
void run_segments(const SegmentView& view, Context& context) {
  with_formula<kOnSegments, Math<T>>(view.values.formula, [&](auto formula) {
    using F = decltype(formula);
    // Float64 has only the general kernel.
    if constexpr (sizeof(T) < 8) {
      switch (band_kind(view)) {
        case BandKind::kOneHead:
          return run_segment_shape<F, ChunkShape<T, BandKind::kOneHead>>(view, context);
        case BandKind::kAligned:
          return run_segment_shape<F, ChunkShape<T, BandKind::kAligned>>(view, context);
        case BandKind::kGeneral:
          break;
      }
    }
    run_segment_shape<F, ChunkShape<T, BandKind::kGeneral>>(view, context);
  });
}

}  // namespace gradops::cuda
