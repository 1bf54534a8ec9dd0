// Dot-product attention in bfloat16 by strips, in the same three passes as the kernels of
// cuda/pattern/, which gather each entry's partner.
#include "cuda/pattern/attention.cuh"
#include "cuda/strip/strip_warp.cuh"
#include "cuda/strip/strips.h"

namespace gradops::cuda {

namespace {

constexpr int64_t kChunkWidth = 32, kMostChunks = 2, kMostRanks = 65535;

__device__ __forceinline__ float quad_sum(float x) {
  return StripWarp<1>::over_quad(x, [](float a, float b) { return add_rounded(a, b); });
}

// The online softmax of a lane's two rows. Sums of cells stay in each lane until the end.
template <int kChunks, bool kBackward>
__global__ void __launch_bounds__(kStripThreads)
    strip_rows_kernel(const __grid_constant__ StripLaunch launch) {
  using Warp = StripWarp<kChunks>;
  const AttentionLaunch& x = launch.operands;
  Warp warp(launch);
  if (!warp.has_work()) return;
  typename Warp::Features queries, out_grads;
  warp.load_own(queries, x.in.row);
  if constexpr (kBackward) warp.load_own(out_grads, x.out_grad);
  warp.run([&] {
    // Forward: weights × values. Backward: weights × keys, and (weights * their gradients) × keys.
    typename Warp::Sums plain = {}, with_grads = {};
    float top[2] = {kMaxOfNothing<float>, kMaxOfNothing<float>}, sum[2] = {}, sum_of_grads[2] = {};
    warp.for_each_step([&](const typename Warp::Partners& step) {
      typename Warp::Features keys, values;
      warp.gather(keys, x.in.col, step);
      warp.gather(values, x.in.value, step);
      Cells weights, grads = {};
      Warp::dots(weights, queries, keys);
      if constexpr (kBackward) Warp::dots(grads, out_grads, values);
      GRADOPS_EACH(half, 2) {
        float raised = top[half];
        GRADOPS_EACH(i, 4) {
          weights[half][i] = warp.has(step, half, i)
                                 ? multiply_rounded(weights[half][i], x.narrow_scale)
                                 : -INFINITY;
          raised = fmaxf(raised, weights[half][i]);
        }
        raised = Warp::over_quad(raised, [](float a, float b) { return fmaxf(a, b); });
        const float factor = approximate_exp(top[half] - raised);
        top[half] = raised;
        sum[half] *= factor, sum_of_grads[half] *= factor;
        GRADOPS_EACH(i, 8 * kChunks) {
          plain[half][i / 8][i % 8] *= factor;
          with_grads[half][i / 8][i % 8] *= factor;
        }
        GRADOPS_EACH(i, 4) {
          weights[half][i] = approximate_exp(weights[half][i] - raised);
          grads[half][i] =
              warp.has(step, half, i) ? multiply_rounded(weights[half][i], grads[half][i]) : 0;
          sum[half] += weights[half][i], sum_of_grads[half] += grads[half][i];
        }
      }
      Warp::add(plain, weights, kBackward ? keys : values);
      if constexpr (kBackward) Warp::add(with_grads, grads, keys);
    });

    bool finite = true;
    GRADOPS_EACH(half, 2) {
      const float total = quad_sum(sum[half]),
                  inverse = total == 0 ? 0 : approximate_inverse(total);
      const float mean = kBackward ? quad_sum(sum_of_grads[half]) * inverse : 0;
      GRADOPS_EACH(i, 8 * kChunks) {
        float& result = plain[half][i / 8][i % 8];
        if (kBackward) result = (with_grads[half][i / 8][i % 8] - mean * result) * x.narrow_scale;
        result *= inverse;
      }
      finite &= warp.store(kBackward ? x.grads.row : x.out, half, plain[half]);
      if (kBackward && warp.rank == 0 && warp.wants(half))
        *reinterpret_cast<RowTerms<float>*>(warp.at(x.row_terms, warp.line(half))) = {
            top[half], inverse, mean};
    }
    return finite;
  });
}

template <int kChunks>
__global__ void __launch_bounds__(kStripThreads)
    strip_columns_kernel(const __grid_constant__ StripLaunch launch) {
  using Warp = StripWarp<kChunks>;
  const AttentionLaunch& x = launch.operands;
  Warp warp(launch);
  if (!warp.has_work()) return;
  typename Warp::Features keys, values;
  warp.load_own(keys, x.in.col);
  warp.load_own(values, x.in.value);
  warp.run([&] {
    typename Warp::Sums key_grads = {}, value_grads = {};
    warp.for_each_step([&](const typename Warp::Partners& step) {
      typename Warp::Features queries, out_grads;
      warp.gather(queries, x.in.row, step);
      warp.gather(out_grads, x.out_grad, step);
      RowTerms<float> terms[4];
      GRADOPS_EACH(i, 4)
      terms[i] =
          *reinterpret_cast<const RowTerms<float>*>(warp.at(x.row_terms, step.cells[i].partner));
      Cells weights, grads;
      Warp::dots(weights, keys, queries);
      Warp::dots(grads, values, out_grads);
      GRADOPS_EACH(half, 2) {
        GRADOPS_EACH(i, 4) {
          const float score = multiply_rounded(weights[half][i], x.narrow_scale);
          const float weight = approximate_exp(score - terms[i].max) * terms[i].inverse_sum;
          const bool exists = warp.has(step, half, i);
          weights[half][i] = exists ? weight : 0;
          grads[half][i] = exists ? weight * (grads[half][i] - terms[i].mean) * x.narrow_scale : 0;
        }
      }
      Warp::add(value_grads, weights, out_grads);
      Warp::add(key_grads, grads, queries);
    });
    bool finite = true;
    GRADOPS_EACH(half, 2) {
      finite &= warp.store(x.grads.col, half, key_grads[half]);
      finite &= warp.store(x.grads.value, half, value_grads[half]);
    }
    return finite;
  });
}

// Float16 lacks the range for the weights' gradients, and wider heads the registers.
bool can_run(const AttentionProblem& problem, const Needs& needs) {
  return problem.score == Score::kDot && problem.type == Dtype::kBFloat16 &&
         needs.extras == kNoExtras && problem.in.scale.data == nullptr && !needs.wide_indices &&
         needs.misalignment % kPackSize<BFloat16> == 0 &&
         needs.width <= kMostChunks * kChunkWidth &&
         larger(problem.heads, problem.batches) <= kMostRanks;
}

void launch_strips(void (*one_chunk)(StripLaunch), void (*two_chunks)(StripLaunch),
                   const AttentionProblem& problem, const Lines& lines, StripLaunch arguments,
                   Context& context) {
  arguments.operands.lines = lines;
  Grid grid{ceil_div(arguments.walked.strips * kWarp, kStripThreads), kStripThreads};
  grid.blocks_y = problem.heads;
  grid.blocks_z = problem.batches;
  launch(widest_head(problem) <= kChunkWidth ? one_chunk : two_chunks, grid, context, arguments);
}

// Until the host knows the plans' verdict, both kinds of kernel are launched and one does nothing.
template <class View>
AttentionLaunch gather_unless_chosen(const WithStrips<View>& call, Context& context) {
  AttentionLaunch arguments = launch_of(call.view, context);
  if (call.rows.suits == Suits::kYes && call.columns.suits == Suits::kYes) return arguments;
  arguments.strip_cells[0] = call.rows.cells();
  arguments.strip_cells[1] = call.columns.cells();
  arguments.most_strip_cells = call.rows.most_cells;
  run_attention<BFloat16>(call.view, arguments, context);
  return arguments;
}

}  // namespace

bool strips_can_run(const AttentionView& view) { return can_run(view.problem, Needs(view)); }
bool strips_can_run(const AttentionGradView& view) { return can_run(view.problem, Needs(view)); }

void run(const WithStrips<AttentionView>& call, Context& context) {
  const AttentionView& view = call.view;
  const AttentionLaunch operands = gather_unless_chosen(call, context);
  launch_strips(strip_rows_kernel<1, false>, strip_rows_kernel<2, false>, view.problem,
                view.rows.lines, {operands, call.rows, call.rows}, context);
}

void run(const WithStrips<AttentionGradView>& call, Context& context) {
  const AttentionGradView& view = call.view;
  const AttentionLaunch operands = gather_unless_chosen(call, context);
  launch_strips(strip_rows_kernel<1, true>, strip_rows_kernel<2, true>, view.problem,
                view.rows.lines, {operands, call.rows, call.columns}, context);
  launch_strips(strip_columns_kernel<1>, strip_columns_kernel<2>, view.problem, view.columns.lines,
                {operands, call.columns, call.rows}, context);
}

}  // namespace gradops::cuda
