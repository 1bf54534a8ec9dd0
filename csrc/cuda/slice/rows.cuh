// The slice engine for slices that lie along memory: a team of threads holds a row in registers.
#pragma once

#include "cuda/slice/split.cuh"

namespace gradops::cuda {

// One thread's share of one input: packs `first`, `first + step`, ... of the row's aligned body.
template <class T, int N, int kPacks>
struct RowShare {
  Pack<T, N> packs[kPacks] = {};

  __device__ __forceinline__ void load(const T* body, int64_t stride, bool aligned, int first,
                                       int step, int count) {
    if (aligned) {
#pragma unroll
      for (int k = 0; k < kPacks; ++k) {
        if (first + k * step < count) packs[k] = load_pack<N>(body + (first + k * step) * N);
      }
    } else if (stride == 0) {
      const T element = *body;
#pragma unroll
      for (int k = 0; k < kPacks; ++k) {
#pragma unroll
        for (int i = 0; i < N; ++i) packs[k].set(i, element);
      }
    } else {
#pragma unroll
      for (int k = 0; k < kPacks; ++k) {
        if (first + k * step >= count) continue;
        const T* address = pinned(body + (first + k * step) * N * stride);
#pragma unroll
        for (int i = 0; i < N; ++i, address += stride) packs[k].set(i, *address);
      }
    }
  }
};

// Out of line, because it is long and rarely needed.
inline __device__ __noinline__ int64_t batched_row_start(const SliceView& view,
                                                         const Operand& operand, int64_t row) {
  return row % view.outer * operand.outer + view.batch_offset(operand, row / view.outer);
}

__device__ __forceinline__ int64_t row_start(const SliceView& view, const Operand& operand,
                                             int64_t row) {
  return view.batch_dims == 0 ? row * operand.outer : batched_row_start(view, operand, row);
}

// A piece of a row that a team holds in registers: at most `most_packs` from `first_pack` on. The
// piece at 0 also takes the loose elements before and after the row's aligned body.
template <class F, class In, class Out, int kPacks>
class HeldRow {
  using V = typename F::Value;
  static constexpr int N = kPackSize<In, Out>;

 public:
  __device__ __forceinline__ HeldRow(const RowPlan& plan, const Team& team, int64_t row,
                                     int64_t first_pack, int most_packs, bool maps = true)
      : view_(plan.view), team_(team), row_(row) {
    const In* a = start_of<const In>(view_.a);
    const In* b = F::kInputs == 2 ? start_of<const In>(view_.b) : a;
    Out* result = start_of<Out>(view_.result);
    if constexpr (F::kReadsSliceInput)
      slice_input_ = load_slice_input<In>(view_, row_start(view_, view_.per_slice[0], row_));
    const bool ragged = kPacks > 1 && plan.ragged;
    const int lead = ragged ? -phase_of<N>(result) & (N - 1) : 0;
    const int64_t body_packs = (view_.length - lead) / static_cast<uint64_t>(N);
    count_ = larger(smaller(body_packs - first_pack, most_packs), 0);
    // Keeps even an empty piece's addresses inside the row.
    const int64_t begin = count_ > 0 ? lead + first_pack * N : 0;
    begin_ = begin;
    result_ = result + begin;
    xs_.load(a + begin * view_.a.along, view_.a.along, plan.a_aligned, team.rank, team.size,
             count_);
    if (F::kReducesSecond || (F::kInputs == 2 && maps))
      ys_.load(b + begin * view_.b.along, view_.b.along, plan.b_aligned, team.rank, team.size,
               count_);

    is_first_ = first_pack == 0 && most_packs > 0;
    if (!ragged || !is_first_) return;
    lead_ = lead;
    tail_ = (view_.length - lead) & (N - 1);
#pragma unroll
    for (int end = 0; end < 2; ++end) {
      if (!has_loose(end)) continue;
      loose_a_[end] = a[loose_at(end) * view_.a.along];
      if constexpr (F::kInputs == 2) loose_b_[end] = b[loose_at(end) * view_.b.along];
    }
  }

  __device__ __forceinline__ void find_label(const SliceFacts<F>& facts) {
    label_ = facts.label_from(view_, begin_);
    weights_ = SliceFacts<F>::weights_from(view_, begin_);
    // The loose elements may be far from the piece.
    if (lead_ + tail_ == 0) return;
    const int from_start = facts.label_from(view_, 0),
              from_end = facts.label_from(view_, view_.length - 1);
    loose_labels_ = (from_start == team_.rank) | (from_end == -team_.rank) << 1;
  }

  __device__ __forceinline__ Partial<F> empty() const {
    if constexpr (F::kReadsSliceInput)
      return Partial<F>::empty(F::reference_of(slice_input_, view_.options));
    return Partial<F>::empty();
  }

  template <class Factors = NoFactors>
  __device__ __forceinline__ Partial<F> reduce(const Factors& factors = {}) {
    Partial<F> partial = empty();
    if constexpr (Partial<F>::kTracksMax) {
      for_each([&](V x, auto y) { partial.preview(x, y, factors); });
      partial.end_preview(factors);
    }
    for_each([&](V x, auto y) { partial.add(x, y, factors); });
    return partial;
  }

  template <class Factors>
  __device__ __forceinline__ void map(const Factors& factors) const {
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      const int pack = team_.rank + k * team_.size;
      if (pack >= count_) continue;
      V mapped[N];
#pragma unroll
      for (int i = 0; i < N; ++i) mapped[i] = F::map(xs_.packs[k].get(i), second(k, i), factors);
      store_pack(result_ + pack * N, Pack<Out, N>::from(mapped));
    }
#pragma unroll
    for (int end = 0; end < 2; ++end) {
      if (!has_loose(end)) continue;
      narrow(F::map(widen(loose_a_[end]), loose_second(end), factors),
             result_[loose_at(end) - lead_]);
    }
    if constexpr (F::kWritesSliceOutput) {
      if (is_first_ && team_.rank == 0) *start_of<V>(view_.per_slice[0]) = factors.slice_output;
    }
  }

 private:
  template <class T>
  __device__ __forceinline__ T* start_of(const Operand& operand) const {
    return static_cast<T*>(operand.data) + row_start(view_, operand, row_);
  }
  __device__ __forceinline__ bool has_loose(int end) const {
    return team_.rank < (end == 0 ? lead_ : tail_);
  }
  __device__ __forceinline__ int64_t loose_at(int end) const {
    return end == 0 ? team_.rank : view_.length - 1 - team_.rank;
  }
  __device__ __forceinline__ auto second(int k, int i) const {
    if constexpr (F::kLabelled) {
      const int pack_start = (team_.rank + k * team_.size) * N;
      return SliceFacts<F>::element(label_ - pack_start == i, weights_, pack_start + i);
    } else {
      return F::kInputs == 2 ? ys_.packs[k].get(i) : V{};
    }
  }
  __device__ __forceinline__ auto loose_second(int end) const {
    if constexpr (F::kLabelled) {
      return SliceFacts<F>::element((loose_labels_ >> end & 1) != 0,
                                    SliceFacts<F>::weights_from(view_, loose_at(end)), 0);
    } else {
      return widen(loose_b_[end]);
    }
  }

  template <class Visitor>
  __device__ __forceinline__ void for_each(Visitor visit) {
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (team_.rank + k * team_.size < count_) {
#pragma unroll
        for (int i = 0; i < N; ++i) visit(xs_.packs[k].get(i), second(k, i));
      }
      xs_.packs[k].repack();
      if constexpr (F::kInputs == 2) ys_.packs[k].repack();
    }
#pragma unroll
    for (int end = 0; end < 2; ++end) {
      if (has_loose(end)) visit(widen(loose_a_[end]), loose_second(end));
    }
  }

  const SliceView& view_;
  const Team& team_;
  int64_t row_, begin_;
  Out* result_;
  int count_, lead_ = 0, tail_ = 0;
  bool is_first_;
  V slice_input_{};
  // For a labelled formula: the label's place and the classes' weights, counted from `begin_`.
  int label_ = 0, loose_labels_ = 0;
  const V* weights_ = nullptr;
  RowShare<In, N, kPacks> xs_, ys_;
  In loose_a_[2] = {}, loose_b_[2] = {};
};

template <class F, class In, class Out, int kPacks>
__global__ void __launch_bounds__(kMostRowThreads)
    rows_kernel(const __grid_constant__ RowPlan plan) {
  Team team = Team::whole_block();
  int64_t row = blockIdx.x;
  if (plan.team_size <= kWarp) {
    team = Team::of(plan.team_size, 1);
    row = (row * blockDim.x + threadIdx.x) >> (__ffs(plan.team_size) - 1);
  }
  // A team past the last row holds nothing, but its warp's shuffles need it.
  const bool real = row < plan.rows;
  HeldRow<F, In, Out, kPacks> held(plan, team, real ? row : 0, 0, real ? plan.part_packs : 0);
  Partial<F> partial[1] = {held.reduce()};
  team_merge(partial, team, shared_memory<typename F::Value>());
  held.map(partial[0].finish(plan.view.options));
}

// A block takes its part of the row in rounds, each as much as its registers hold. One round stays
// there from the reduce to the map; the others are read again, from L2.
template <class F, class In, class Out>
__global__ void __launch_bounds__(kMostRowThreads)
    split_rows_kernel(const __grid_constant__ RowPlan plan) {
  constexpr int kPacks = kHeldPacks / F::kInputs;
  const Team team = Team::whole_block();
  const int round_packs = kPacks * team.size;
  const auto row_and_part = [&] {
    unsigned item = item_of_block(plan.split);
    forget(item);
    return uint2{item / plan.split.parts, item % plan.split.parts};
  };
  const auto hold = [&](int done, bool maps) {
    const uint2 place = row_and_part();
    return HeldRow<F, In, Out, kPacks>(plan, team, place.x,
                                       int64_t{place.y} * plan.part_packs + done,
                                       min(plan.part_packs - done, round_packs), maps);
  };

  const bool reduces = plan.split.pass != Pass::kMap;
  Partial<F> others = Partial<F>::empty();
#pragma unroll 1
  for (int done = round_packs; reduces && done < plan.part_packs; done += round_packs)
    others.merge(hold(done, false).reduce());
  auto held = hold(0, plan.split.pass != Pass::kReduce);
  Partial<F> partial[1] = {reduces ? held.reduce() : held.empty()};
  partial[0].merge(others);
  auto* scratch = shared_memory<typename F::Value>();
  const uint2 place = row_and_part();
  if (!complete(partial, plan.split, place.x, place.y, team, scratch,
                reinterpret_cast<Partial<F>*>(scratch + blockDim.x)))
    return;
  const auto factors = partial[0].finish(plan.view.options);
  held.map(factors);
#pragma unroll 1
  for (int done = round_packs; done < plan.part_packs; done += round_packs)
    hold(done, true).map(factors);
  leave(plan.split);
}

template <class F, class In, class Out>
void run_rows(const SliceView& view, Context& context) {
  constexpr int kPacks = kHeldPacks / F::kInputs;
  const RowPlan plan = plan_rows(view, context.most_cluster_blocks());
  const int threads = plan.block_threads;
  const Grid grid{ceil_div(plan.rows * plan.team_size, threads), threads,
                  (threads + 4) * sizeof(typename F::Value)};
  if (plan.split.pass != Pass::kWhole) {
    launch_passes<F>(split_rows_kernel<F, In, Out>, grid, plan.rows, plan, context);
  } else {
    launch(plan.light ? rows_kernel<F, In, Out, 1> : rows_kernel<F, In, Out, kPacks>, grid, context,
           plan);
  }
}

}  // namespace gradops::cuda
