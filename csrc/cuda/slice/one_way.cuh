// The slice engine for formulas that only reduce or only map. They plan, load and split as the
// others do, but nothing has to stay on chip.
#pragma once

#include "cuda/slice/boxes.cuh"
#include "cuda/slice/one_way_columns.cuh"
#include "cuda/slice/summary.h"

namespace gradops::cuda {

// A team takes its part of a row in rounds, each as much as its registers hold.
template <class F, class T>
__global__ void __launch_bounds__(kOneWayRowThreads, sizeof(T) == 8 ? 2 : 3)
    one_way_rows_kernel(const __grid_constant__ RowPlan plan) {
  using V = typename F::Value;
  const SliceView& view = plan.view;
  Team team = Team::whole_block();
  const unsigned item = item_of_block(plan.split);
  int64_t row = item;
  unsigned part = 0;
  if (plan.team_size <= kWarp) {
    team = Team::of(plan.team_size, 1);
    row = (row * blockDim.x + threadIdx.x) >> (__ffs(plan.team_size) - 1);
  } else if (plan.split.parts > 1) {
    row = item / plan.split.parts;
    part = item % plan.split.parts;
  }
  // A team past the last row holds nothing, but its warp's shuffles need it.
  const bool real = row < plan.rows;
  if (!real) row = 0;
  const int64_t slice = row_start(view, view.per_slice[0], row);
  const SliceFacts<F> facts(view, slice, plan.scalars);
  constexpr int kPacks = kHeldPacks / F::kInputs;
  const int round_packs = kPacks * team.size;
  const auto hold = [&](int done) {
    HeldRow<F, T, T, kPacks> held(plan, team, row, int64_t{part} * plan.part_packs + done,
                                  real ? min(plan.part_packs - done, round_packs) : 0);
    held.find_label(facts);
    return held;
  };

  if constexpr (F::kMaps) {
    const auto held = hold(0);
    held.map(facts.prepare(view));
  } else {
    Partial<F> total[1] = {Partial<F>::empty()};
    if (plan.split.pass != Pass::kMap) {
#pragma unroll 1
      for (int done = 0; done < plan.part_packs; done += round_packs) {
        const Partial<F> round = hold(done).reduce(facts.prepare(view));
        if (done == 0) {
          total[0] = round;
        } else {
          total[0].merge(round);
        }
      }
    }
    if (!complete(total, plan.split, row, part, team, shared_memory<V>())) return;
    SummaryShare<V> share;
    if (real && team.rank == 0) share = facts.conclude(view, total[0], slice);
    share.publish(plan.split.shares);
  }
}

// A thread takes one slice at a time, so that neighbours read neighbouring per-slice operands.
template <class F, class T>
__global__ void __launch_bounds__(kBoxThreads, sizeof(T) == 8 ? 4 : 7)
    one_way_boxes_kernel(const __grid_constant__ BoxPlan plan) {
  using V = typename F::Value;
  constexpr int N = kPackSize<T>;
  const SliceView& view = plan.view;
  const BoxPlace place(plan, item_of_block(plan.split));
  const Extents extents = place.extents;
  const bool reads = F::kMaps || plan.split.pass != Pass::kMap;
  T* result = place.in<T>(view, view.result);
  T* const xs = shared_at<T>(0) + (plan.ragged ? phase_of<N>(result) : 0);
  if (reads) stage_box<N, true>(plan.a, extents, place.in<const T>(view, view.a), xs);
  // The second input's box is laid out as the first's, this many elements further on.
  const int to_second = plan.b_at / static_cast<int>(sizeof(T));
  if constexpr (F::kInputs == 2) {
    if (reads) stage_box<N, true>(plan.b, extents, place.in<const T>(view, view.b), xs + to_second);
  }

  const Team team = Team::of(plan.team_size, plan.team_stride);
  const int size_bits = __ffs(team.size) - 1, teams = kBoxThreads >> size_bits;
  const int own_team =
      (team.leader >> size_bits & -team.stride) + (team.leader & (team.stride - 1));
  const int own_rows = reads ? (extents.along - team.rank + team.size - 1) >> size_bits : 0;
  const int step = team.size * plan.along_stride;
  const bool alone = team.size == 1 && plan.split.pass == Pass::kWhole;
  const V* weights = SliceFacts<F>::weights_from(view, place.along + team.rank);

  struct Slice {
    int slab, column;
    bool real;
  };
  const auto slice_at = [&](int unit) {
    const int slab = plan.units.divide(unit), column = unit - slab * plan.units.value;
    const bool real = slab < extents.outer && column < extents.inner;
    return real ? Slice{slab, column, true} : Slice{0, 0, false};
  };
  const Operand& strides = view.per_slice[0];
  const int64_t first_slice = (view.batch_dims == 0 ? 0 : batch_start(view, strides, place.batch)) +
                              place.outer * strides.outer + place.inner * strides.inner;
  const auto offset_of = [&](Slice slice) {
    return first_slice + unsigned(slice.slab) * strides.outer +
           unsigned(slice.column) * strides.inner;
  };
  // The next slice's label and operands load while the current slice is worked on.
  Slice next = slice_at(own_team);
  SliceFacts<F> next_facts(view, offset_of(next), plan.scalars);
  wait_for_copies();
  __syncthreads();

  SummaryShare<V> share;
#pragma unroll 1
  for (int done = 0; done < extents.outer * plan.units.value; done += teams) {
    const Slice slice = next;
    const SliceFacts<F> facts = next_facts;
    next = slice_at(done + teams + own_team);
    if (next.real) next_facts = SliceFacts<F>(view, offset_of(next), plan.scalars);
    const int label = facts.label_from(view, place.along + team.rank);
    const auto for_each_element = [&](auto visit) {
      T* at = xs + (slice.slab * plan.outer_stride + slice.column + team.rank * plan.along_stride);
      int row = 0;
      const auto rows_at_once = [&](auto rows) {
        constexpr int kCount = decltype(rows)::value;
        T x[kCount];
#pragma unroll
        for (int k = 0; k < kCount; ++k) x[k] = at[k * step];
#pragma unroll
        for (int k = 0; k < kCount; ++k) {
          if constexpr (F::kInputs == 2) {
            visit(at[k * step], widen(x[k]), widen(at[k * step + to_second]));
          } else {
            const int own = row + k * team.size;
            visit(at[k * step], widen(x[k]), SliceFacts<F>::element(own == label, weights, own));
          }
        }
        at += kCount * step;
        row += kCount * team.size;
      };
      int left = slice.real ? own_rows : 0;
#pragma unroll 1
      for (; left >= 4; left -= 4) rows_at_once(std::integral_constant<int, 4>{});
#pragma unroll 1
      for (; left > 0; --left) rows_at_once(std::integral_constant<int, 1>{});
    };

    const auto factors = facts.prepare(view);
    if constexpr (F::kMaps) {
      for_each_element([&](T& stored, V x, auto of) { narrow(F::map(x, of, factors), stored); });
    } else {
      Partial<F> total[1] = {Partial<F>::empty()};
      for_each_element([&](T&, V x, auto of) { total[0].preview(x, of, factors); });
      total[0].end_preview(factors);
      for_each_element([&](T&, V x, auto of) { total[0].add(x, of, factors); });
      if (!alone && !complete(total, plan.split, place.panel, place.part, team,
                              shared_at<V>(plan.scratch_at))) {
        return;
      }
      if (slice.real && team.rank == 0) share.add(facts.conclude(view, total[0], offset_of(slice)));
    }
  }
  if constexpr (F::kMaps) {
    __syncthreads();
    unstage_box<N>(plan.result, extents, result, xs);
  } else {
    share.publish(plan.split.shares);
  }
}

// A bit for each per-slice operand that has one value for all slices.
inline unsigned scalars_of(const SliceView& view) {
  unsigned scalars = 0;
  for (int i = 1; i < kMostPerSlice; ++i) {
    const Operand& operand = view.per_slice[i];
    int64_t strides = operand.outer | operand.inner;
    for (int d = 0; d < view.batch_dims; ++d) strides |= operand.batch[d];
    scalars |= unsigned{strides == 0} << i;
  }
  return scalars;
}

// `grid` has a block for each panel.
template <class F, class Plan>
void launch_one_way(void (*kernel)(Plan), Grid grid, Plan plan, Context& context) {
  Split& split = plan.split;
  plan.scalars = scalars_of(plan.view);
  if constexpr (F::kMaps) {
    // The kMap pass runs backwards, to begin with what the forward formula left in L2.
    split.pass = Pass::kMap;
    grid.blocks *= split.parts;
    launch(kernel, grid, context, plan);
  } else {
    if constexpr (!std::is_same_v<Plan, ColumnPlan>) {
      if (split.pass == Pass::kReduce) {
        publish_totals<F>(kernel, grid, plan, context);
        plan.keep_first_part();
      }
    }
    const Summary& summary = plan.view.summary;
    const int64_t warps = grid.blocks * (grid.threads / kWarp);
    if (summary.loss != nullptr)
      split.shares = context.scratch(warps * sizeof(SummaryShare<typename F::Value>));
    launch(kernel, grid, context, plan);
    if (summary.loss != nullptr)
      summarize(summary, accumulation_type(plan.view.input_type), split.shares, warps, context);
  }
}

template <class F, class T>
void run_one_way(const SliceView& view, Context& context) {
  if constexpr (F::kPerSlice <= kMostColumnOperands) {
    if (const ColumnPlan plan = plan_columns(view); plan.warps > 0) {
      return launch_one_way<F>(one_way_columns_kernel<F, T>,
                               {ceil_div(plan.warps, kColumnThreads / kWarp), kColumnThreads}, plan,
                               context);
    }
  }
  if (!suits_rows(view)) {
    const BoxPlan plan = plan_boxes(view, 1, context.most_shared_bytes());
    return launch_one_way<F>(one_way_boxes_kernel<F, T>,
                             {plan.panels, kBoxThreads, static_cast<size_t>(plan.shared_bytes)},
                             plan, context);
  }
  const RowPlan plan = plan_rows(view, 1);
  const int threads = plan.block_threads;
  launch_one_way<F>(
      one_way_rows_kernel<F, T>,
      {ceil_div(plan.rows * plan.team_size, threads), threads, threads * sizeof(typename F::Value)},
      plan, context);
}

}  // namespace gradops::cuda
