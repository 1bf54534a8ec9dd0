// The segment engine. Entries are cut into equal tiles whatever the groups' sizes, and a tile into
// chunks, one for each thread and head. A segmented scan finds the totals inside a tile. Tiles that
// share a group exchange partials while they wait on chip; the tiles of a group too long for that
// publish theirs and are visited again at the end.
#pragma once

#include "cuda/boundaries.h"
#include "cuda/exchange.cuh"
#include "cuda/staging.cuh"

namespace gradops::cuda {

constexpr int kSegmentThreads = 256, kSegmentWarps = kSegmentThreads / kWarp;
// Odd, so that neighbouring threads read different banks.
constexpr int kChunk = 17;

struct SegmentPlan {
  SliceView view;
  IndexArray order;
  Boundaries boundaries;
  // Up to a warp of heads forms a sheet; each (outer, sheet) is an independent problem.
  int head_lanes;  // a power of two
  int sheet_heads;
  unsigned sheets, problems;
  // The operand's tiles are contiguous runs with the result's phase.
  bool a_flat, b_flat, result_flat;
  unsigned* tickets;
  void* slots;  // [problem][tile][SlotKind]
};

enum SlotKind : uint8_t {
  kEntering,  // the tile's part of the group that comes in from the tile before
  kLeaving,   // its part of the group that begins in it and goes on
  kTotal,     // the whole of that group, if it is long
  kSlotKinds,
};

template <class F, class T>
struct SegmentMemory {
  static constexpr int kElements = kSegmentThreads * kChunk + 2 * kPackSize<T>;

  alignas(16) T inputs[F::kInputs][kElements];  // the result overwrites the first
  // By thread: the group that ends at its chunk's first start. Then by head: the tile's last group.
  Partial<F> closed[kSegmentThreads + kWarp];
  Partial<F> warp_open[kSegmentWarps][kWarp];  // the group still open at each warp's end
  Partial<F> crossing[2][kWarp];               // the totals of the groups that enter and leave
  typename F::Value scratch[kSegmentThreads];
  unsigned start_lanes[kSegmentWarps];  // lanes whose chunk has a start
  unsigned mailbox;
};

template <class F>
__device__ __forceinline__ Partial<F> from_lane_below(Partial<F> partial, int distance) {
  partial.sum = __shfl_up_sync(kFullWarp, partial.sum, distance);
  if constexpr (Partial<F>::kTracksPeak) {
    partial.reference = __shfl_up_sync(kFullWarp, partial.reference, distance);
  }
  return partial;
}

template <class F, class T>
class SegmentTile {
  using V = typename F::Value;
  using State = Partial<F>;
  static constexpr int N = kPackSize<T>;

 public:
  __device__ __forceinline__ SegmentTile(const SegmentPlan& plan, unsigned problem, int tile)
      : plan_(plan),
        memory_(*shared_memory<SegmentMemory<F, T>>()),
        problem_(problem),
        tile_(tile) {
    head_ = thread_index() & (plan.head_lanes - 1);
    chunk_ = thread_index() >> (__ffs(plan.head_lanes) - 1);
  }

  __device__ __forceinline__ void process(bool revisit, Tickets& tickets) {
    const Boundaries& boundaries = plan_.boundaries;
    const int phase = plan_.result_flat ? phase_of<N>(in_tile<T>(plan_.view.result)) : 0;
    T* const xs = memory_.inputs[0] + phase;
    stage(xs);

    const int64_t entry = first_entry() + chunk_ * kChunk;
    const uint32_t* words = boundaries.starts + (entry >> 5);
    const uint32_t starts = __funnelshift_r(words[0], words[1], entry & 31) & ((1U << kChunk) - 1);
    const TileSpan entering = boundaries.crossings[tile_],
                   leaving = boundaries.crossings[tile_ + 1];
    const unsigned start_lanes = __ballot_sync(kFullWarp, starts != 0);
    if (lane() == 0) memory_.start_lanes[warp()] = start_lanes;
    wait_for_copies();
    __syncthreads();

    // Spare lanes repeat the sheet's last head, and write nothing.
    const int pitch = plan_.sheet_heads;
    T* const mine = xs + chunk_ * kChunk * pitch + min(head_, heads() - 1);
    const auto second = [&](int k) {
      return F::kInputs == 2 ? widen(mine[k * pitch + SegmentMemory<F, T>::kElements]) : V{};
    };
    const int first_start = __ffs(starts | 1U << kChunk) - 1;
    State running[kChunk], open = State::empty(), leading = open;
#pragma unroll
    for (int k = 0; k < kChunk; ++k) {
      if (starts >> k & 1) open = State::empty();
      open.add(widen(mine[k * pitch]), second(k));
      running[k] = open;
      if (k < first_start) leading = open;
    }

    const int closer = first_thread_with_start();
    scan_chunks(open, leading, starts != 0, start_lanes, closer, entering, leaving);
    if (!revisit && (boundaries.is_long(entering) || boundaries.is_long(leaving))) {
      if (boundaries.is_long(entering) && entering.last == tile_) publish_total(entering);
      tickets.draw();
      return;
    }
    if (warp() < 2) await_total(warp() == 0 ? entering : leaving, memory_.crossing[warp()]);
    __syncthreads();
    tickets.draw();

    const auto total_closed_by = [&](int thread) {
      if (thread == closer && entering.last != 0) return memory_.crossing[0][head_];
      if (thread == kSegmentThreads && leaving.last != 0) return memory_.crossing[1][head_];
      return memory_.closed[thread + head_];
    };
    const State first_total = total_closed_by(thread_index() - head_);
    State total = total_closed_by(next_thread_with_start(start_lanes));
    if (head_ < heads()) {
#pragma unroll
      for (int k = kChunk - 1; k >= 0; --k) {
        if (starts >> (k + 1) & 1) total = k < first_start ? first_total : running[k];
        narrow(F::map(widen(mine[k * pitch]), second(k), total.finish(plan_.view.options)),
               mine[k * pitch]);
      }
    }
    __syncthreads();
    unstage(xs);
  }

 private:
  static __device__ __forceinline__ int lane() { return thread_index() % kWarp; }
  static __device__ __forceinline__ int warp() { return thread_index() / kWarp; }
  __device__ __forceinline__ int64_t first_entry() const {
    return int64_t{tile_} * plan_.boundaries.tile_entries;
  }
  __device__ __forceinline__ int entries() const {
    return smaller(plan_.boundaries.tile_entries, plan_.view.length - first_entry());
  }
  __device__ __forceinline__ unsigned sheet() const {
    return plan_.sheets == 1 ? 0 : problem_ % plan_.sheets;
  }
  __device__ __forceinline__ int heads() const {
    return smaller(plan_.sheet_heads, plan_.view.inner - int64_t{sheet()} * plan_.sheet_heads);
  }

  template <class U>
  __device__ __forceinline__ U* in_problem(const Operand& operand) const {
    const unsigned outer = plan_.sheets == 1 ? problem_ : problem_ / plan_.sheets;
    return static_cast<U*>(operand.data) +
           (outer * operand.outer + int64_t{sheet()} * plan_.sheet_heads * operand.inner);
  }
  template <class U>
  __device__ __forceinline__ U* in_tile(const Operand& operand) const {
    return in_problem<U>(operand) + first_entry() * operand.along;
  }

  // Without a contiguous run, a thread moves every (threads / head_lanes)-th entry of its head.
  __device__ __forceinline__ int scattered_entry(int k) const {
    return chunk_ + k * (plan_.boundaries.tile_entries / kChunk);
  }
  __device__ __forceinline__ int scattered_count() const {
    const int step = plan_.boundaries.tile_entries / kChunk;
    return head_ < heads() ? (entries() - chunk_ + step - 1) >> (__ffs(step) - 1) : 0;
  }
  __device__ __forceinline__ int64_t scattered_offset(const Operand& operand, int k) const {
    const int64_t entry = first_entry() + scattered_entry(k);
    return (plan_.order.data != nullptr ? plan_.order[entry] : entry) * operand.along +
           head_ * operand.inner;
  }

  __device__ __forceinline__ void stage(T* shared) const {
    const int length = entries() * plan_.sheet_heads;
#pragma unroll 1
    for (int input = 0; input < F::kInputs; ++input, shared += SegmentMemory<F, T>::kElements) {
      const Operand& operand = input == 0 ? plan_.view.a : plan_.view.b;
      if (input == 0 ? plan_.a_flat : plan_.b_flat) {
        stage_run<kSegmentThreads, N>(shared, in_tile<const T>(operand), length);
      } else {
        const T* global = in_problem<const T>(operand);
        stage_elements<T>(
            scattered_count(), [&](int k) { return global + scattered_offset(operand, k); },
            [&](int k) { return shared + scattered_entry(k) * plan_.sheet_heads + head_; });
      }
    }
  }

  __device__ __forceinline__ void unstage(const T* shared) const {
    const Operand& operand = plan_.view.result;
    if (plan_.result_flat) {
      unstage_run<kSegmentThreads, N>(shared, in_tile<T>(operand), entries() * plan_.sheet_heads);
      return;
    }
    T* global = in_problem<T>(operand);
#pragma unroll 6
    for (int k = 0; k < scattered_count(); ++k) {
      global[scattered_offset(operand, k)] = shared[scattered_entry(k) * plan_.sheet_heads + head_];
    }
  }

  // These give the thread of head 0 in a chunk that has a start, or kSegmentThreads if none has.
  __device__ __forceinline__ int first_thread_with_start(int from_warp = 0) const {
    for (int w = from_warp; w < kSegmentWarps; ++w) {
      if (memory_.start_lanes[w] != 0) return w * kWarp + __ffs(memory_.start_lanes[w]) - 1;
    }
    return kSegmentThreads;
  }
  __device__ __forceinline__ int next_thread_with_start(unsigned start_lanes) const {
    const unsigned later = start_lanes & (~1U << (lane() | (plan_.head_lanes - 1)));
    return later != 0 ? warp() * kWarp + __ffs(later) - 1 : first_thread_with_start(warp() + 1);
  }

  __device__ __forceinline__ Slots<F> slots() const {
    return {static_cast<typename Slots<F>::Word*>(plan_.slots), plan_.head_lanes};
  }
  __device__ __forceinline__ int64_t slot(int tile, SlotKind kind) const {
    return (int64_t{problem_} * plan_.boundaries.tiles + tile) * kSlotKinds + kind;
  }

  // Fills `closed`, and publishes the tile's parts of the groups that cross its edges. `open` is
  // the chunk from its last start on, and `leading` the chunk up to its first.
  __device__ __forceinline__ void scan_chunks(State open, State leading, bool has_start,
                                              unsigned start_lanes, int closer, TileSpan entering,
                                              TileSpan leaving) {
    const int lanes = plan_.head_lanes, chunk_lane = lane() - head_;
    // The first lane that belongs to the group open at this chunk's end.
    const int reach = max(31 - __clz(start_lanes & (kFullWarp >> (31 - lane()))), 0) & -lanes;
    State scanned = open;
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      if (distance < lanes) continue;
      const State below = from_lane_below(scanned, distance);
      if (chunk_lane - distance >= reach) scanned.merge(below);
    }
    if (chunk_lane + lanes == kWarp) memory_.warp_open[warp()][head_] = scanned;
    State closed = from_lane_below(scanned, lanes & (kWarp - 1));
    if (chunk_lane == 0) closed = State::empty();
    __syncthreads();

    const bool is_last = thread_index() + lanes >= kSegmentThreads;
    if (!has_start && !is_last) return;
    if ((start_lanes & ((1U << chunk_lane) - 1)) == 0) {
      for (int w = warp() - 1; w >= 0; --w) {
        closed.merge(memory_.warp_open[w][head_]);
        if (memory_.start_lanes[w] != 0) break;
      }
    }
    closed.merge(leading);
    memory_.closed[thread_index()] = closed;
    if (entering.last != 0 && (thread_index() - head_ == closer || closer == kSegmentThreads)) {
      slots().publish(slot(tile_, kEntering), head_, closed);
    }
    if (!is_last) return;
    const State last = has_start ? open : closed;
    memory_.closed[kSegmentThreads + head_] = last;
    if (leaving.last != 0 && leaving.first == tile_)
      slots().publish(slot(tile_, kLeaving), head_, last);
  }

  // The merge of `parts` slots: `first_kind` of the group's first tile, then each next tile's part.
  template <int kBatch>
  __device__ __forceinline__ State gather_group(TileSpan span, SlotKind first_kind, int parts,
                                                int threads) const {
    const auto row_of = [&](int part) {
      return slot(span.first + part, part == 0 ? first_kind : kEntering);
    };
    const int lanes = plan_.head_lanes;
    State total[1] = {State::empty()};
    gather<kBatch>(total, slots(), parts, row_of, head_,
                   Team::of(threads >> (__ffs(lanes) - 1), lanes), memory_.scratch);
    return total[0];
  }

  // By the whole block.
  __device__ __forceinline__ void publish_total(TileSpan span) const {
    const State total =
        gather_group<8>(span, kLeaving, span.last - span.first + 1, kSegmentThreads);
    if (chunk_ == 0) slots().publish(slot(span.first, kTotal), head_, total);
  }

  // By one warp.
  __device__ __forceinline__ void await_total(TileSpan span, State* by_head) const {
    if (span.last == 0) return;
    const bool is_long = plan_.boundaries.is_long(span);
    const State total = gather_group<2>(span, is_long ? kTotal : kLeaving,
                                        is_long ? 1 : span.last - span.first + 1, kWarp);
    if (lane() == head_) by_head[head_] = total;
  }

  const SegmentPlan& plan_;
  SegmentMemory<F, T>& memory_;
  const unsigned problem_;
  const int tile_;
  int head_, chunk_;
};

// Items are the first visits of all tiles, problem by problem, and then the revisits.
template <class F, class T>
__global__ void __launch_bounds__(kSegmentThreads, sizeof(T) == 8            ? 2
                                                   : Partial<F>::kTracksPeak ? 3
                                                                             : 4)
    segments_kernel(const __grid_constant__ SegmentPlan plan) {
  const Boundaries& boundaries = plan.boundaries;
  const unsigned first_visits = plan.problems * boundaries.tiles;
  Tickets tickets(plan.tickets);
  unsigned* mailbox = &shared_memory<SegmentMemory<F, T>>()->mailbox;
  for (unsigned item = blockIdx.x;; item = tickets.next(mailbox)) {
    const bool revisit = item >= first_visits;
    unsigned problem = 0, tile = item;
    if (revisit) {
      const unsigned count = *boundaries.revisit_count, index = item - first_visits;
      if (index >= plan.problems * count) return;
      problem = index / count;
      tile = boundaries.revisits[index % count];
    } else if (plan.problems > 1) {
      problem = item / boundaries.tiles;
      tile = item % boundaries.tiles;
    }
    SegmentTile<F, T>(plan, problem, tile).process(revisit, tickets);
  }
}

}  // namespace gradops::cuda
