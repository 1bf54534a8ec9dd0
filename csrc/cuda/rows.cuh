// The slice engine for slices that lie along memory: a team of threads holds a row in registers.
#pragma once

#include "cuda/split.cuh"

namespace gradops::cuda {

// One thread's share of one input: packs `first`, `first + step`, ... of the row's aligned body.
template <class T, int N, int kPacks>
struct RowShare {
  Pack<T, N> packs[kPacks];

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
        const T* address = body + (first + k * step) * N * stride;
#pragma unroll
        for (int i = 0; i < N; ++i, address += stride) packs[k].set(i, *address);
      }
    }
  }
};

template <class F, class In, class Out, int kPacks, bool kSplit>
__device__ __forceinline__ void process_row(const RowPlan& plan, const Team& team, int64_t row,
                                            int part) {
  using V = typename F::Value;
  constexpr int N = kPackSize<In, Out>;
  constexpr bool kRagged = kPacks > 1;
  const SliceView& view = plan.view;
  const bool real = row < plan.rows;
  if (!real) row = 0;

  const auto start_of = [&](const Operand& operand) {
    if (view.batch_dims == 0) return row * operand.outer;
    return row % view.outer * operand.outer + view.batch_offset(operand, row / view.outer);
  };
  const In* a = static_cast<const In*>(view.a.data) + start_of(view.a);
  const In* b = static_cast<const In*>(view.b.data) + (F::kInputs == 2 ? start_of(view.b) : 0);
  Out* result = static_cast<Out*>(view.result.data) + start_of(view.result);

  const int lead = kRagged && plan.ragged ? -phase_of<N>(result) & (N - 1) : 0;
  const int64_t body_packs = (view.length - lead) / static_cast<uint64_t>(N);
  const int64_t first_pack = kSplit ? int64_t{part} * plan.part_packs : 0;
  const int count = real ? smaller(body_packs - first_pack, plan.part_packs) : 0;
  // Keeps even an empty part's addresses inside the row.
  const int64_t begin = count > 0 ? lead + first_pack * N : 0;

  V norm{};
  if constexpr (F::kReference == Reference::kNorm) norm = load_norm<In>(view, start_of(view.norm));
  RowShare<In, N, kPacks> xs, ys;
  xs.load(a + begin * view.a.along, view.a.along, plan.a_aligned, team.rank, team.size, count);
  if constexpr (F::kInputs == 2) {
    ys.load(b + begin * view.b.along, view.b.along, plan.b_aligned, team.rank, team.size, count);
  }

  // The loose elements before and after the body go to the first threads of part 0.
  const int64_t loose_at[2] = {team.rank, lead + body_packs * N + team.rank};
  const bool takes_loose = kRagged && plan.ragged && real && part == 0;
  const bool has_loose[2] = {takes_loose && team.rank < lead,
                             takes_loose && loose_at[1] < view.length};
  In loose_a[2] = {}, loose_b[2] = {};
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    if (!has_loose[e]) continue;
    loose_a[e] = a[loose_at[e] * view.a.along];
    if constexpr (F::kInputs == 2) loose_b[e] = b[loose_at[e] * view.b.along];
  }

  Partial<F> partial[1] = {Partial<F>::empty()};
  if constexpr (F::kReference == Reference::kNorm) {
    partial[0].reference = F::reference_of(norm, view.options);
  }
  const auto second = [&](int k, int i) { return F::kInputs == 2 ? ys.packs[k].get(i) : V{}; };
  const auto for_each_held = [&](auto visit) {
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (team.rank + k * team.size < count) {
#pragma unroll
        for (int i = 0; i < N; ++i) visit(xs.packs[k].get(i), second(k, i));
      }
      xs.packs[k].repack();
      if constexpr (F::kInputs == 2) ys.packs[k].repack();
    }
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      if (has_loose[e]) visit(widen(loose_a[e]), widen(loose_b[e]));
    }
  };
  V* scratch = shared_memory<V>();
  if (!kSplit || plan.split.pass != Pass::kMap) {
    if constexpr (Partial<F>::kTracksPeak)
      for_each_held([&](V x, V y) { partial[0].preview(x, y); });
    for_each_held([&](V x, V y) { partial[0].add(x, y); });
  }
  if constexpr (kSplit) {
    auto* mailbox = reinterpret_cast<Partial<F>*>(scratch + blockDim.x);
    if (!complete(partial, plan.split, row, part, team, scratch, mailbox)) return;
  } else {
    team_merge(partial, team, scratch);
  }

  const auto factors = partial[0].finish(view.options);
#pragma unroll
  for (int k = 0; k < kPacks; ++k) {
    const int pack = team.rank + k * team.size;
    if (pack >= count) continue;
    V mapped[N];
#pragma unroll
    for (int i = 0; i < N; ++i) mapped[i] = F::map(xs.packs[k].get(i), second(k, i), factors);
    store_pack(result + begin + pack * N, Pack<Out, N>::from(mapped));
  }
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    if (!has_loose[e]) continue;
    narrow(F::map(widen(loose_a[e]), widen(loose_b[e]), factors), result[loose_at[e]]);
  }
  if constexpr (F::kWritesNorm) {
    if (real && part == 0 && team.rank == 0) {
      static_cast<V*>(view.norm.data)[start_of(view.norm)] = factors.norm;
    }
  }
  if constexpr (kSplit) leave(plan.split);
}

template <class F, class In, class Out, int kPacks>
__global__ void __launch_bounds__(kMostRowThreads)
    rows_kernel(const __grid_constant__ RowPlan plan) {
  Team team = Team::whole_block();
  int64_t row = blockIdx.x;
  if (plan.team_size <= kWarp) {
    team = Team::of(plan.team_size, 1);
    row = (row * blockDim.x + threadIdx.x) >> (__ffs(plan.team_size) - 1);
  }
  process_row<F, In, Out, kPacks, false>(plan, team, row, 0);
}

template <class F, class In, class Out>
__global__ void __launch_bounds__(kMostRowThreads)
    split_rows_kernel(const __grid_constant__ RowPlan plan) {
  const unsigned item = item_of_block(plan.split), parts = plan.split.parts;
  process_row<F, In, Out, kHeldPacks / F::kInputs, true>(plan, Team::whole_block(), item / parts,
                                                         item % parts);
}

template <class F, class In, class Out>
void run_rows(const SliceView& view, Context& context) {
  constexpr int kPacks = kHeldPacks / F::kInputs;
  const RowPlan plan = plan_rows(view, context.most_cluster_blocks());
  const int threads = plan.block_threads;
  const Grid grid{ceil_div(plan.rows * plan.team_size, threads), threads,
                  (threads + 2) * sizeof(typename F::Value)};
  if (plan.split.pass != Pass::kWhole) {
    launch_passes<F>(split_rows_kernel<F, In, Out>, grid, plan.rows, plan, context);
  } else {
    launch(plan.light ? rows_kernel<F, In, Out, 1> : rows_kernel<F, In, Out, kPacks>, grid, context,
           plan);
  }
}

}  // namespace gradops::cuda
