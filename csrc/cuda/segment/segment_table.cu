// The segment engine for an unsorted index. Values stay where they are, and each group is summed in
// a table with integer atomics, whose result does not depend on their order: one pass finds the
// group's scale, and the next adds its terms in fixed point.
#include "core/slice/partial.h"
#include "core/slice/registry.h"
#include "core/slice/trace.h"
#include "cuda/common/team.cuh"

namespace gradops::cuda {
namespace {

constexpr int kThreads = 256, kPerThread = 4, kPerBlock = kThreads * kPerThread;
constexpr uint32_t kSignBit = 1U << 31, kInfinity = FloatLayout<float>::kExponentMask;

using Sum = unsigned long long;

struct TablePlan {
  SliceView view;
  IndexGroups groups;
  unsigned elements, blocks;  // of one sweep over the values
  // Atomics that miss L2 are several times slower, so a sweep serves one window of the cells.
  unsigned cells, window_cells;
  int fraction_bits;
  // By cell, which is (outer, group, head). They start out zeroed.
  uint32_t* maxima;
  uint32_t* scales;  // the largest magnitude of a term
  Sum* sums;
  Sum* remainders;  // what rounding took from tiny terms, in `fraction_bits` more bits; or null
  float* totals;    // [cell][sum, and maximum if there is one]
};

template <class F>
constexpr bool kNeedsScale = !F::kTermsAtMostOne;

// An integer that rises with x, for atomicMax. It is highest for NaN.
__device__ __forceinline__ uint32_t ordered_bits(float x) {
  const auto bits = bit_cast<uint32_t>(x);
  return x != x ? ~0U : (bits & kSignBit) != 0 ? ~bits : bits | kSignBit;
}
template <class F>
__device__ __forceinline__ float maximum_of(uint32_t bits) {
  bits = max(bits, ordered_bits(F::kLowestMax));
  return bit_cast<float>((bits & kSignBit) != 0 ? bits ^ kSignBit : ~bits);
}

__device__ __forceinline__ double power_of_two(int exponent) {
  return __hiloint2double((1023 + exponent) << 20, 0);
}
// The place of the binary point in a cell's fixed-point sum.
__device__ __forceinline__ int point_of(const TablePlan& plan, uint32_t scale) {
  return plan.fraction_bits + 126 - static_cast<int>(scale >> 23);
}

// A thread's elements. One that is past the end, or outside the block's window, is not `real`.
template <class F, class T>
struct Elements {
  unsigned at[kPerThread], cell[kPerThread];
  bool real[kPerThread];
  float a[kPerThread], b[kPerThread] = {};

  __device__ __forceinline__ explicit Elements(const TablePlan& plan) {
    const SliceView& view = plan.view;
    const unsigned window = blockIdx.x / plan.blocks, block = blockIdx.x % plan.blocks;
    const unsigned heads = view.inner, length = view.length;
    bool valid = true;
#pragma unroll
    for (int k = 0; k < kPerThread; ++k) {
      at[k] = block * kPerBlock + k * kThreads + threadIdx.x;
      const unsigned element = min(at[k], plan.elements - 1);
      const unsigned row = heads == 1 ? element : element / heads, head = element - row * heads;
      const unsigned outer = view.outer == 1 ? 0 : row / length, entry = row - outer * length;
      const auto read = [&](const Operand& operand) {
        return widen(static_cast<const T*>(
            operand.data)[outer * operand.outer + entry * operand.along + head * operand.inner]);
      };
      const uint64_t group = plan.groups.index[entry];
      a[k] = read(view.a);
      if constexpr (F::kInputs == 2) b[k] = read(view.b);
      const bool inside = group < static_cast<uint64_t>(plan.groups.groups);
      valid &= inside;
      cell[k] = (outer * plan.groups.groups + group) * heads + head;
      real[k] =
          inside && at[k] == element && cell[k] - window * plan.window_cells < plan.window_cells;
    }
    GRADOPS_DEVICE_ASSERT(valid, "index out of range");
  }
};

// Combines the values of the warp's lanes that have the same cell, so that a large group does not
// queue up at one address. True in the one lane that then holds them all.
template <class V, class Op>
__device__ __forceinline__ bool combine_in_warp(unsigned cell, bool real, V& value, Op op) {
  const int lane = lane_index();
  const unsigned peers = __match_any_sync(kFullWarp, real ? cell : ~0U);
  int next = real ? __ffs(peers & (~1U << lane)) - 1 : -1;
  while (__any_sync(kFullWarp, next >= 0)) {
    const V theirs = __shfl_sync(kFullWarp, value, next);
    const int their_next = __shfl_sync(kFullWarp, next, next);
    if (next >= 0) value = op(value, theirs), next = their_next;
  }
  return real && __ffs(peers) - 1 == lane;
}

__device__ __forceinline__ void add_to_cell(Sum* table, unsigned cell, bool real, Sum value) {
  if (combine_in_warp(cell, real, value, [](Sum p, Sum q) { return p + q; }))
    atomicAdd(table + cell, value);
}

template <class Inputs, class Measure>
__device__ __forceinline__ void raise_cells(uint32_t* table, const Inputs& x, Measure measure) {
  // Most elements of a large group don't raise its maximum, and a load costs less than an atomic.
  uint32_t seen[kPerThread];
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) seen[k] = x.real[k] ? load_relaxed(table + x.cell[k]) : ~0U;
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    const uint32_t mine = measure(x.a[k], x.b[k]);
    if (mine > seen[k]) atomicMax(table + x.cell[k], mine);
  }
}

template <class F, class T>
__global__ void __launch_bounds__(kThreads)
    table_scale_kernel(const __grid_constant__ TablePlan plan) {
  const Elements<F, T> x(plan);
  if constexpr (Partial<F>::kTracksMax)
    raise_cells(plan.maxima, x, [](float a, float b) { return ordered_bits(F::magnitude(a, b)); });
  if constexpr (kNeedsScale<F>) {
    raise_cells(plan.scales, x,
                [](float a, float b) { return bit_cast<uint32_t>(F::term(a, b, 0)) & ~kSignBit; });
  }
}

// Where the scale is infinite, the sum counts the infinite terms of each sign instead.
constexpr Sum kOnePositive = 1, kOneNegative = Sum{1} << 32;

template <class F, class T>
__global__ void __launch_bounds__(kThreads)
    table_sum_kernel(const __grid_constant__ TablePlan plan) {
  const Elements<F, T> x(plan);
  uint32_t known[kPerThread];
#pragma unroll
  for (int k = 0; k < kPerThread; ++k)
    known[k] = x.real[k] ? (kNeedsScale<F> ? plan.scales : plan.maxima)[x.cell[k]] : 0;
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    const uint32_t scale = kNeedsScale<F> ? known[k] : FloatLayout<float>::kOne;
    const float term = F::term(x.a[k], x.b[k], kNeedsScale<F> ? 0 : maximum_of<F>(known[k]));
    const double scaled = term * power_of_two(point_of(plan, scale));
    Sum fixed = __double2ll_rn(scaled);
    if (scale >= kInfinity) fixed = !isinf(term) ? 0 : term > 0 ? kOnePositive : kOneNegative;
    add_to_cell(plan.sums, x.cell[k], x.real[k], fixed);
    // A larger term keeps at least 20 significant bits, so its remainder is dropped.
    const bool tiny = plan.remainders != nullptr && x.real[k] && fabs(scaled) < 0x1p20 && term != 0;
    if (__any_sync(kFullWarp, tiny)) {
      add_to_cell(plan.remainders, x.cell[k], tiny,
                  __double2ll_rn((scaled - rint(scaled)) * power_of_two(plan.fraction_bits)));
    }
  }
}

template <class F>
using Total = Pack<float, Partial<F>::kTracksMax ? 2 : 1>;

// Turns each sum into a float beside its maximum, so that the map needs one load for each element.
template <class F>
__global__ void __launch_bounds__(kThreads)
    table_total_kernel(const __grid_constant__ TablePlan plan) {
  const unsigned cell = blockIdx.x * kThreads + threadIdx.x;
  if (cell >= plan.cells) return;
  const Sum fixed = plan.sums[cell];
  const uint32_t scale = kNeedsScale<F> ? plan.scales[cell] : FloatLayout<float>::kOne;
  Total<F> total;
  float& sum = total.elements[0];
  const long long remainder = plan.remainders != nullptr ? plan.remainders[cell] : 0;
  sum = (static_cast<long long>(fixed) + remainder * power_of_two(-plan.fraction_bits)) *
        power_of_two(-point_of(plan, scale));
  if (scale >= kInfinity) {
    const float size = bit_cast<float>(scale);
    sum = (fixed % kOneNegative != 0 ? size : 0) - (fixed >= kOneNegative ? size : 0);
    if (scale > kInfinity) sum = size;
  }
  if constexpr (Partial<F>::kTracksMax) {
    total.elements[1] = maximum_of<F>(plan.maxima[cell]);
    if (!kNeedsScale<F> && !isfinite(total.elements[1])) sum = NAN;
  }
  reinterpret_cast<Total<F>*>(plan.totals)[cell] = total;
}

template <class F, class T>
__global__ void __launch_bounds__(kThreads)
    table_map_kernel(const __grid_constant__ TablePlan plan) {
  constexpr int kWords = sizeof(Total<F>) / sizeof(float);
  const Elements<F, T> x(plan);
  Total<F> totals[kPerThread] = {};
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    if (x.real[k]) totals[k] = load_pack<kWords>(plan.totals + x.cell[k] * kWords);
  }
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    const auto factors = F::finish(totals[k].get(kWords - 1), totals[k].get(0), plan.view.options);
    if (x.real[k])
      narrow(F::map(x.a[k], x.b[k], factors), static_cast<T*>(plan.view.result.data)[x.at[k]]);
  }
}

int64_t count_windows(int64_t table_bytes, const Context& context) {
  if (tuning.table_window_kb > 0)
    return ceil_div(table_bytes, int64_t{tuning.table_window_kb} * 1024);
  // The entries stream through the rest of L2. Each sweep reads them all, so many sweeps would cost
  // more than the misses do.
  constexpr int64_t kPercentOfL2 = 48, kMostWindows = 8;
  const int64_t windows = ceil_div(table_bytes, larger(context.l2_bytes * kPercentOfL2 / 100, 1));
  return windows <= kMostWindows ? windows : 1;
}

template <class F, class T>
void run_table_formula(const SegmentView& view, Context& context) {
  const SliceView& values = view.values;
  TablePlan plan{values, view.by_index};
  plan.elements = values.outer * values.length * values.inner;
  plan.blocks = ceil_div(plan.elements, kPerBlock);
  plan.cells = larger(values.outer * view.by_index.groups * values.inner, 1);
  plan.fraction_bits = 62;
  for (int64_t most = 1; most < values.length; most *= 2) --plan.fraction_bits;

  constexpr int kScaleBytes = sizeof(uint32_t) * (Partial<F>::kTracksMax + kNeedsScale<F>);
  // Up to this length, all of a group's rounding errors together are below float32's own.
  constexpr int64_t kMostWithoutRemainders = 1 << 19;
  const size_t sums = size_t{plan.cells} * (values.length > kMostWithoutRemainders ? 2 : 1);
  plan.sums =
      static_cast<Sum*>(zeroed_scratch(sums * sizeof(Sum) + plan.cells * kScaleBytes, context));
  plan.remainders = sums > plan.cells ? plan.sums + plan.cells : nullptr;
  plan.maxima = reinterpret_cast<uint32_t*>(plan.sums + sums);
  plan.scales = plan.maxima + (Partial<F>::kTracksMax ? plan.cells : 0);
  plan.totals = static_cast<float*>(context.scratch(plan.cells * sizeof(Total<F>)));

  const auto sweep = [&](auto kernel, int64_t windows) {
    plan.window_cells = ceil_div(plan.cells, windows);
    launch(kernel, {windows * plan.blocks, kThreads}, context, plan);
  };
  const auto windows_for = [&](int64_t cell_bytes) {
    return count_windows(plan.cells * cell_bytes, context);
  };
  sweep(table_scale_kernel<F, T>, windows_for(kScaleBytes));
  sweep(table_sum_kernel<F, T>, windows_for(sizeof(Sum) + sizeof(uint32_t)));
  launch(table_total_kernel<F>, {ceil_div(plan.cells, kThreads), kThreads}, context, plan);
  sweep(table_map_kernel<F, T>, 1);
}

}  // namespace

void run_in_table(const SegmentView& view, Context& context) {
  if (segment_trace.on) segment_trace.facts = {{"table", 1}};
  with_dtype(view.values.input_type, [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof(T) < 8) {
      with_formula<kOnSegments, Math<T>>(view.values.formula, [&](auto formula) {
        run_table_formula<decltype(formula), T>(view, context);
      });
    }
  });
}

}  // namespace gradops::cuda
