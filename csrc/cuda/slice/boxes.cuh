// The slice engine for every layout that the row kernel does not take. A block copies an
// (outer, along, inner) box to shared memory, in each operand's own order, and works on it there.
#pragma once

#include "cuda/common/staging.cuh"
#include "cuda/slice/split.cuh"

namespace gradops::cuda {

// Out of line, because it is long and rarely needed.
inline __device__ __noinline__ int64_t batch_start(const SliceView& view, const Operand& operand,
                                                   int64_t batch) {
  return view.batch_offset(operand, batch);
}

struct BoxPlace {
  Extents extents;
  int64_t inner, along, outer, batch;  // of the first element
  unsigned panel, part;

  __device__ __forceinline__ BoxPlace(const BoxPlan& plan, unsigned item) {
    const auto take = [&](Axis axis) {
      if (plan.boxes[axis] == 1) return 0U;
      const unsigned index = item % plan.boxes[axis];
      item /= plan.boxes[axis];
      return index;
    };
    // A cluster's parts must be consecutive blocks. Otherwise blocks follow the memory order.
    const bool clustered = plan.split.pass == Pass::kCluster;
    if (clustered) part = take(kAlong);
    const unsigned strip = take(kInner);
    if (!clustered) part = take(kAlong);
    panel = item * plan.boxes[kInner] + strip;
    const unsigned slab = plan.view.batch_dims == 0 ? item : take(kOuter);
    batch = item;
    inner = int64_t{strip} * plan.extent[kInner];
    along = int64_t{part} * plan.extent[kAlong];
    outer = int64_t{slab} * plan.extent[kOuter];
    extents = {static_cast<int>(smaller(plan.extent[kInner], plan.view.inner - inner)),
               static_cast<int>(smaller(plan.extent[kAlong], plan.view.length - along)),
               static_cast<int>(smaller(plan.extent[kOuter], plan.view.outer - outer))};
  }

  template <class T>
  __device__ __forceinline__ T* in(const SliceView& view, const Operand& operand) const {
    const int64_t start = view.batch_dims == 0 ? 0 : view.batch_offset(operand, batch);
    return static_cast<T*>(operand.data) +
           (start + outer * operand.outer + along * operand.along + inner * operand.inner);
  }
};

template <class T>
__device__ __forceinline__ T* shared_at(int byte_offset) {
  return reinterpret_cast<T*>(shared_memory<char>() + byte_offset);
}

// A thread works on kLanes neighbouring slices: a whole pack, or one.
template <class F, class In, class Out, int kLanes>
__global__ void __launch_bounds__(kBoxThreads,
                                  sizeof(In) == 8 || F::kReference != Reference::kNone ? 5 : 6)
    boxes_kernel(const __grid_constant__ BoxPlan plan) {
  using V = typename F::Value;
  constexpr int N = kPackSize<In, Out>;
  constexpr bool kPacked = kLanes > 1;
  const SliceView& view = plan.view;
  const BoxPlace place(plan, item_of_block(plan.split));
  const Extents extents = place.extents;
  if (plan.split.pass == Pass::kReduce) let_next_kernel_start();

  Out* result = place.in<Out>(view, view.result);
  const int phase = !kPacked && plan.ragged ? phase_of<N>(result) : 0;
  In* const xs = shared_at<In>(0) + phase;
  In* const ys = shared_at<In>(plan.b_at) + phase;
  Out* const staged_result = shared_at<Out>(plan.result_at) + phase;
  const int inputs = F::kReducesSecond || plan.split.pass != Pass::kReduce ? F::kInputs : 1;
#pragma unroll 1
  for (int input = 0; input < inputs; ++input) {
    stage_box<N, !kPacked>(input == 0 ? plan.a : plan.b, extents,
                           place.in<const In>(view, input == 0 ? view.a : view.b),
                           input == 0 ? xs : ys);
  }
  const bool narrow_slice_input = sizeof(In) == 2 && view.slice_input_type == view.input_type;
  if constexpr (F::kReadsSliceInput) {
    const Extents slices{extents.inner, 1, extents.outer};
    if (narrow_slice_input) {
      stage_scattered(plan.slice_input, slices, place.in<const In>(view, view.per_slice[0]),
                      shared_at<In>(plan.slice_input_at));
    } else {
      stage_scattered(plan.slice_input, slices, place.in<const V>(view, view.per_slice[0]),
                      shared_at<V>(plan.slice_input_at));
    }
  }
  wait_for_copies();
  __syncthreads();

  const Team team = Team::of(plan.team_size, plan.team_stride);
  const int size_bits = __ffs(team.size) - 1, teams = kBoxThreads >> size_bits;
  const int own_team =
      (team.leader >> size_bits & -team.stride) + (team.leader & (team.stride - 1));
  const int own_rows = (extents.along - team.rank + team.size - 1) >> size_bits;
  const int step = team.size * plan.along_stride;
  const bool alone = team.size == 1 && plan.split.pass == Pass::kWhole;
#pragma unroll 1
  for (int done = 0; done < extents.outer * plan.units.value; done += teams) {
    const int slab = plan.units.divide(done + own_team);
    const int column = (done + own_team - slab * plan.units.value) * kLanes;
    const bool real = slab < extents.outer && column < extents.inner;
    const int top = slab * plan.outer_stride + column + team.rank * plan.along_stride;
    const auto for_each_row = [&](auto visit) {
      const auto rows_at_once = [&](auto rows, int at) {
        constexpr int count = decltype(rows)::value;
        Pack<In, kLanes> x[count], y[count];
#pragma unroll
        for (int k = 0; k < count; ++k) {
          x[k] = load_pack<kLanes>(xs + at + k * step);
          y[k] = F::kInputs == 2 ? load_pack<kLanes>(ys + at + k * step) : x[k];
        }
#pragma unroll
        for (int k = 0; k < count; ++k) visit(at + k * step, x[k], y[k]);
      };
      int left = real ? own_rows : 0, at = top;
#pragma unroll 1
      for (; !kPacked && left >= 4; left -= 4, at += 4 * step)
        rows_at_once(std::integral_constant<int, 4>{}, at);
#pragma unroll 1
      for (; left > 0; --left, at += step) rows_at_once(std::integral_constant<int, 1>{}, at);
    };

    Partial<F> partials[kLanes];
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      partials[i] = Partial<F>::empty();
      if constexpr (F::kReadsSliceInput) {
        const int at = real ? slab * plan.extent[kInner] + column + i : 0;
        partials[i].reference =
            F::reference_of(narrow_slice_input ? widen(shared_at<In>(plan.slice_input_at)[at])
                                               : shared_at<V>(plan.slice_input_at)[at],
                            view.options);
      }
    }
    if (plan.split.pass != Pass::kMap) {
      if constexpr (Partial<F>::kTracksMax) {
        for_each_row([&](int, auto x, auto y) {
#pragma unroll
          for (int i = 0; i < kLanes; ++i) partials[i].preview(x.get(i), y.get(i));
        });
      }
      for_each_row([&](int, auto x, auto y) {
#pragma unroll
        for (int i = 0; i < kLanes; ++i) partials[i].add(x.get(i), y.get(i));
      });
    }
    if (!alone &&
        !complete(partials, plan.split, place.panel, place.part, team,
                  shared_at<V>(plan.scratch_at), shared_at<Partial<F>>(plan.mailbox_at))) {
      return;
    }

    typename F::Factors factors[kLanes];
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      factors[i] = partials[i].finish(view.options);
      if constexpr (F::kWritesSliceOutput) {
        if (real && team.rank == 0 && place.part == 0) {
          const Operand& output = view.per_slice[0];
          place.in<V>(view, output)[slab * output.outer + (column + i) * output.inner] =
              factors[i].slice_output;
        }
      }
    }
    Out* target = result + (slab * view.result.outer + team.rank * view.result.along + column);
    for_each_row([&](int at, auto x, auto y) {
      V mapped[kLanes];
#pragma unroll
      for (int i = 0; i < kLanes; ++i) mapped[i] = F::map(x.get(i), y.get(i), factors[i]);
      store_pack(kPacked ? target : staged_result + at, Pack<Out, kLanes>::from(mapped));
      target += team.size * view.result.along;
    });
  }
  if constexpr (!kPacked) {
    __syncthreads();
    unstage_box<N>(plan.result, extents, result, staged_result);
  }
  leave(plan.split);
}

template <class F, class In, class Out>
void run_boxes(const SliceView& view, Context& context) {
  const BoxPlan plan = plan_boxes(view, context.most_cluster_blocks(), context.most_shared_bytes());
  launch_passes<F>(
      plan.packed ? boxes_kernel<F, In, Out, kPackSize<In, Out>> : boxes_kernel<F, In, Out, 1>,
      {0, kBoxThreads, static_cast<size_t>(plan.shared_bytes)}, plan.panels, plan, context);
}

}  // namespace gradops::cuda
