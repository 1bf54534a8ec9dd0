// The segment engine's kernels for one-way formulas.
#include "core/slice/registry.h"
#include "cuda/common/per_slice.cuh"
#include "cuda/common/slots.cuh"
#include "cuda/segment/group_lanes.cuh"
#include "cuda/segment/group_window.cuh"
#include "cuda/segment/segment_plan.h"

namespace gradops::cuda {
namespace {

constexpr int kWarps = 4, kMergeThreads = 256;

template <class T, class Visitor>
__device__ __forceinline__ void for_each_between(T* at, const T* end, int step, Visitor visit) {
#pragma unroll 1
  for (; at + 3 * step < end; at += 4 * step) {
    const T x[4] = {at[0], at[step], at[2 * step], at[3 * step]};
#pragma unroll
    for (int k = 0; k < 4; ++k) visit(at[k * step], widen(x[k]));
  }
#pragma unroll
  for (int k = 0; k < 3; ++k) {
    if (at + k * step < end) visit(at[k * step], widen(at[k * step]));
  }
}

template <class F, class T>
__global__ void __launch_bounds__(kWarps* kWarp, sizeof(T) == 8 ? 6 : 10)
    groups_kernel(const __grid_constant__ GroupPlan plan) {
  using V = typename F::Value;
  const SliceView& view = plan.view;
  int64_t task = int64_t{blockIdx.x} * kWarps + warp_index(), problem = 0;
  if (task >= plan.warps) {
    problem = task / plan.warps, task %= plan.warps;
    if (problem >= plan.problems) return;
  }
  const bool is_stretch = task < plan.stretches;
  if (plan.by_lane && !is_stretch &&
      take_groups_by_lane<F, T>(plan, static_cast<int>(task - plan.stretches))) {
    return;
  }
  const GroupColumn column(plan, problem);
  const GroupWindow<T> window(plan, column);
  const int lane = lane_index(), team_lane_bits = plan.head_bits + plan.team_bits;

  GroupPiece own;
  if (is_stretch) {
    own = GroupPiece::of_stretch(plan, task);
    if (F::kReduces && problem == 0 && lane == 0) {
      const bool is_first = own.group >= 0 && own.begin == plan.offsets[own.group];
      plan.cut_groups[task] = is_first ? own.group : -1;
    }
    if (own.group < 0) return;
  } else {
    own = GroupPiece::whole(plan, ((task - plan.stretches) * kWarp + lane) >> team_lane_bits);
  }
  // First the teams take their own pieces, and then the whole warp takes each long one.
  const bool is_long = !is_stretch && own.count > plan.most_team_entries;
  unsigned long_lanes =
      __ballot_sync(kFullWarp, is_long && (lane & ((1 << team_lane_bits) - 1)) == 0);
  GroupPiece piece = is_long ? GroupPiece{} : own;
  int team_bits = is_stretch ? 5 - plan.head_bits : plan.team_bits;
#pragma unroll 1
  while (true) {
    const bool is_real = piece.group >= 0 && column.exists;
    const int64_t slice = is_real ? column.slice(plan, piece.group) : 0;
    const SliceFacts<F> facts(view, slice, 0);
    if constexpr (F::kMaps) {
      window.template for_each<true>(piece, team_bits, [&](T* first, const T* end, int step) {
        const auto factors = facts.prepare(view);
        for_each_between(first, end, step,
                         [&](T& stored, V x) { narrow(F::map(x, V{}, factors), stored); });
      });
    } else {
      Partial<F> total[1] = {Partial<F>::empty()};
      window.template for_each<false>(piece, team_bits, [&](T* first, const T* end, int step) {
        Partial<F> part{total[0].reference, 0};
        for_each_between(first, end, step, [&](T&, V x) { part.preview(x, V{}); });
        for_each_between(first, end, step, [&](T&, V x) { part.add(x, V{}); });
        total[0].raise_max(part.reference);
        total[0].sum += part.sum;
      });
      const Team team = Team::of(1 << team_bits, 1 << plan.head_bits);
      team_merge(total, team, nullptr);
      if (team.rank == 0 && is_real && is_stretch)
        Slots<F>{plan.slots, team.stride}.publish(problem * plan.stretches + task, lane, total[0]);
      if (team.rank == 0 && is_real && !is_stretch) facts.conclude(view, total[0], slice);
    }
    if (long_lanes == 0) return;
    piece = own.of_lane(__ffs(long_lanes) - 1);
    long_lanes &= long_lanes - 1;
    team_bits = 5 - plan.head_bits;
  }
}

// A block looks at a warp's worth of stretches, and concludes the cut groups that begin there.
template <class F>
__global__ void __launch_bounds__(kMergeThreads)
    cut_groups_kernel(const __grid_constant__ GroupPlan plan) {
  const int64_t blocks = ceil_div(plan.stretches, kWarp), problem = blockIdx.x / blocks;
  const int64_t stretches = blockIdx.x % blocks * kWarp, own = stretches + lane_index();
  const GroupColumn column(plan, problem);
  const Team team = Team::of(kMergeThreads >> plan.head_bits, 1 << plan.head_bits);
  wait_for_previous_kernel();
  for (unsigned cut = __ballot_sync(kFullWarp, own < plan.stretches && plan.cut_groups[own] >= 0);
       cut != 0; cut &= cut - 1) {
    const int64_t first = stretches + __ffs(cut) - 1, group = plan.cut_groups[first];
    const int pieces = ceil_div(plan.offsets[group + 1], plan.stretch_entries) - first;
    Partial<F> total[1] = {Partial<F>::empty()};
    gather<4>(
        total, Slots<F>{plan.slots, team.stride}, column.exists ? pieces : 0,
        [&](int piece) { return problem * plan.stretches + first + piece; }, team.leader, team,
        shared_memory<typename F::Value>(), 0);
    if (team.rank != 0 || !column.exists) continue;
    const int64_t slice = column.slice(plan, group);
    SliceFacts<F>(plan.view, slice, 0).conclude(plan.view, total[0], slice);
  }
}

GroupPlan plan_groups(const SegmentView& view) {
  // In elements for each lane: of a usual group, of a window, and of a stretch.
  constexpr int kUsualElements = 32, kWindowElements = 44, kStretchElements = 128;
  const SliceView& values = view.values;
  const int size = size_of(values.input_type);
  GroupPlan plan{values, view.by_offsets.offsets, view.order, view.by_offsets.groups};
  plan.pitch = smaller(values.inner, kWarp);
  plan.head_bits = bits_for(plan.pitch);
  plan.sheets = ceil_div(values.inner, kWarp);
  plan.problems = values.outer * plan.sheets;
  const int warp_bits = bits_for(kWarp) - plan.head_bits;
  const int64_t mean = values.length / plan.groups;
  plan.team_bits = smaller(bits_for(ceil_div(mean * 7 / 8, kUsualElements)), warp_bits);
  // Longer stretches cut fewer groups, where enough of them are left to fill the device.
  constexpr int64_t kEnoughStretches = 4096;
  const int64_t shortest = kStretchElements << warp_bits;
  plan.stretch_entries = smaller(larger(values.length / kEnoughStretches, shortest), 4 * shortest);
  plan.most_team_entries =
      plan.team_bits == warp_bits ? plan.stretch_entries : (3 * kUsualElements << plan.team_bits);
  plan.window_entries = kWindowElements << warp_bits;
  plan.window_bytes = round_up(plan.window_entries * plan.pitch * size, 16) + 16;
  if (values.length > plan.stretch_entries)
    plan.stretches = ceil_div(values.length, plan.stretch_entries);
  plan.warps = plan.stretches + ceil_div(plan.groups, 1 << (warp_bits - plan.team_bits));
  plan.flat = plan.sheets == 1 && view.order.data == nullptr &&
              is_flat(values, values.a, values.result.data != nullptr ? values.result : values.a);
  static_assert(kMostLaneEntries <= kWindowElements);
  constexpr int64_t kMostMeanByLane = 8, kMostByLane = int64_t{1} << 30;
  plan.by_lane = plan.flat && plan.problems == 1 && mean <= kMostMeanByLane &&
                 larger(values.length, plan.groups) << plan.head_bits < kMostByLane;
  return plan;
}

template <class F, class T>
void run_groups(GroupPlan plan, Context& context) {
  const bool merges = F::kReduces && plan.stretches > 0;
  if (merges) {
    // Slot rows are numbered in 32 bits.
    const int64_t rows = plan.problems * plan.stretches;
    if (rows > UINT32_MAX) check(cudaErrorInvalidConfiguration);
    plan.cut_groups = static_cast<int64_t*>(context.scratch(plan.stretches * sizeof(int64_t)));
    plan.slots = context.scratch(Slots<F>::bytes(rows, 1 << plan.head_bits));
  }
  launch(groups_kernel<F, T>,
         {ceil_div(plan.problems * plan.warps, kWarps), kWarps * kWarp,
          static_cast<size_t>(kWarps * plan.window_bytes)},
         context, plan);
  if constexpr (F::kReduces) {
    if (!merges) return;
    launch(cut_groups_kernel<F>,
           {plan.problems * ceil_div(plan.stretches, kWarp), kMergeThreads,
            kMergeThreads * sizeof(typename F::Value), true},
           context, plan);
  }
}

}  // namespace

void run_by_groups(const SegmentView& view, Context& context) {
  with_dtype(view.values.input_type, [&](auto element) {
    using T = decltype(element);
    with_formula<kOnGroups, Math<T>>(view.values.formula, [&](auto formula) {
      run_groups<decltype(formula), T>(plan_groups(view), context);
    });
  });
}

}  // namespace gradops::cuda
