// mv_grad. A block walks down a strip of columns: it writes the outer product, or sums the matrix
// times `grad`. A column-major matrix is summed along memory by a second kernel.
#include "cuda/mv/mv_strip.cuh"

namespace gradops::cuda {
namespace {

constexpr int kRowsAtOnce = 4;  // in flight for each thread
constexpr int kAcrossPacks = 2;
constexpr int kLeastThreadRows = 8;
// A trip is kRowsAtOnce rows for each thread. Few trips keep the blocks close together in memory;
// more leave fewer partial sums, which matters only to a sum down the columns.
constexpr int kLeastSumTrips = 6, kMostSumTrips = 16, kAcrossTrips = 2, kWriteTrips = 2;
// A narrower misaligned row is mostly loose ends, and moves element by element.
constexpr int kLeastRaggedPacks = 8;

template <class T, int N, int kParts, bool kSums>
__global__ void __launch_bounds__(kStripThreads, 4)
    sum_down_kernel(const __grid_constant__ StripPlan plan) {
  using A = Acc<T>;
  Strip<T, N, kParts, 1> strip(plan);
  if constexpr (kSums) let_next_kernel_start();
  Pack<T, N> across;
  if constexpr (!kSums) across = strip.load_across(0);
  A sums[N] = {};
  for (int64_t row = strip.first_row; row < strip.end_row && strip.inside_bits != 0;
       row += kRowsAtOnce * strip.row_step) {
    forget(strip.inside_bits);
    Element<A, kParts> down[kRowsAtOnce];
    Pack<T, N> packs[kRowsAtOnce][1] = {};
    if constexpr (kSums) strip.load_rows(row, packs);
#pragma unroll
    for (int r = 0; r < kRowsAtOnce; ++r) {
      down[r] = Element<A, kParts>::template load<T>(
          plan.down, smaller(row + r * strip.row_step, plan.height - 1));
    }
#pragma unroll
    for (int r = 0; !kSums && r < kRowsAtOnce; ++r) {
      if (row + r * strip.row_step >= strip.end_row) continue;
      A values[N];
      across.repack();
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = down[r].times_conjugate(across, i);
      strip.store_product(row + r * strip.row_step, values);
    }
#pragma unroll
    for (int r = 0; kSums && r < kRowsAtOnce; ++r) {
      if (row + r * strip.row_step >= strip.end_row) continue;
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] += down[r].times_conjugate(packs[r][0], i);
    }
  }
  // This kernel may have started before the sums were finished. It must not end before they are,
  // because the next kernel in the stream waits for this kernel alone.
  if (!kSums && blockIdx.x == gridDim.x - 1) wait_for_previous_kernel();
  if constexpr (kSums) {
    team_sum(sums, strip.team, shared_memory<A>());
    if (strip.team.rank != 0) return;
    T* const result = static_cast<T*>(plan.sums) + strip.first_column;
    if (plan.parts == 1 && strip.whole(0) && phase_of<N>(result) == 0)
      return store_global_pack(result, Pack<T, N>::from(sums));
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (strip.inside(0, i))
        strip.store_sum(strip.range, plan.width, strip.first_column + i, sums[i]);
    }
  }
}

template <class T, int N, int kParts>
__global__ void __launch_bounds__(kStripThreads, 3)
    sum_across_kernel(const __grid_constant__ StripPlan plan) {
  using A = Acc<T>;
  Strip<T, N, kParts, kAcrossPacks> strip(plan);
  let_next_kernel_start();
  const Team along_row = Team::of(plan.lanes, 1);
  Pack<T, N> across[kAcrossPacks];
#pragma unroll
  for (int k = 0; k < kAcrossPacks; ++k) across[k] = strip.load_across(k);
  // Every lane of a warp makes the same number of trips, for the shuffles' sake.
  const int64_t lag = strip.team.rank * plan.classes;
  for (int64_t row = strip.first_row; row - lag < strip.end_row;
       row += kRowsAtOnce * strip.row_step) {
    forget(strip.inside_bits);
    Pack<T, N> packs[kRowsAtOnce][kAcrossPacks] = {};
    strip.load_rows(row, packs);
    A sums[kRowsAtOnce * kParts] = {};
#pragma unroll
    for (int k = 0; k < kAcrossPacks; ++k) {
      across[k].repack();
#pragma unroll
      for (int i = 0; i < N; ++i) {
        Element<A, kParts> factor;
#pragma unroll
        for (int p = 0; p < kParts; ++p) factor.parts[p] = across[k].get(i - i % kParts + p);
#pragma unroll
        for (int r = 0; r < kRowsAtOnce; ++r)
          sums[r * kParts + i % kParts] += factor.times_conjugate(packs[r][k], i);
      }
    }
    team_sum(sums, along_row, static_cast<A*>(nullptr));
#pragma unroll
    for (int i = 0; i < kRowsAtOnce * kParts; ++i) {
      const int64_t at = row + i / kParts * strip.row_step;
      if (along_row.rank == 0 && at < strip.end_row) {
        strip.store_sum(strip.strip, plan.height * kParts, at * kParts + i % kParts, sums[i]);
      }
    }
  }
}

constexpr int kFinishThreads = 512, kFinishLoads = 16;

struct FinishPlan {
  const void* sums;
  void* result;
  int64_t parts, length;
  int lanes;
};

template <class T>
__global__ void __launch_bounds__(kFinishThreads, 3) finish_sums_kernel(const FinishPlan plan) {
  using A = Acc<T>;
  const Team team = Team::of(kFinishThreads / plan.lanes, plan.lanes);
  const int64_t at = int64_t{blockIdx.x} * plan.lanes + team.leader;
  A sum[1] = {};
  let_next_kernel_start();
  wait_for_previous_kernel();
  for (int64_t first = team.rank; at < plan.length && first < plan.parts;
       first += kFinishLoads * team.size) {
    const A* address = static_cast<const A*>(plan.sums) + first * plan.length + at;
    const int left = smaller(plan.parts - first, INT32_MAX);
    A batch = 0;
#pragma unroll
    for (int k = 0; k < kFinishLoads; ++k, address += team.size * plan.length) {
      batch += k * team.size < left ? *address : 0;
    }
    sum[0] += batch;
  }
  team_sum(sum, team, shared_memory<A>());
  if (team.rank == 0 && at < plan.length) narrow(sum[0], static_cast<T*>(plan.result)[at]);
}

template <class T>
void finish_sums(const StripPlan& plan, int64_t length, void* result, Context& context) {
  // Few lanes where the sums are few and long, so that there are still enough blocks.
  const int64_t for_blocks = smaller(power_of_two_below(length / context.multiprocessors), kWarp);
  const int lanes =
      larger(for_blocks, kFinishThreads / power_of_two_above(ceil_div(plan.parts, kFinishLoads)));
  launch(finish_sums_kernel<T>,
         {ceil_div(length, lanes), kFinishThreads, kFinishThreads * sizeof(Acc<T>), true}, context,
         FinishPlan{plan.sums, result, plan.parts, length, lanes});
}

enum class Sum : uint8_t { kNone, kDown, kAcross };

template <class T, int N, int kParts>
void run_strips(StripPlan plan, Sum sum, bool ragged, void* result, Context& context) {
  const int64_t pitch = plan.product != nullptr ? plan.width : plan.pitch;
  // Whole sectors, so that two blocks don't write to one.
  plan.alignment = ragged ? 2 * N : N;
  plan.classes = 1;
  while (pitch * plan.classes % plan.alignment != 0) plan.classes *= 2;
  const int64_t packs = ceil_div(plan.width + (ragged ? plan.alignment - kParts : 0), N);
  const int thread_packs = sum == Sum::kAcross ? kAcrossPacks : 1;
  plan.lanes = smaller(power_of_two_above(ceil_div(packs, thread_packs)), kWarp);
  // With few rows, a block is wider and fewer threads share a column, or merging would cost more
  // than their rows do.
  const int64_t wide_lanes = kStripThreads / power_of_two_below(plan.height / kLeastThreadRows);
  if (sum != Sum::kAcross && wide_lanes > kWarp &&
      packs / wide_lanes >= tuning.mv_least_blocks * context.multiprocessors)
    plan.lanes = wide_lanes;
  plan.strips = ceil_div(packs, plan.lanes * thread_packs);

  const int64_t trip_rows = int64_t{kStripThreads} / plan.lanes * plan.classes * kRowsAtOnce;
  const auto cut_rows = [&](int64_t trips) {
    plan.range_rows = trip_rows * trips;
    return ceil_div(plan.height, plan.range_rows) * plan.classes;
  };
  void (*kernel)(StripPlan) = nullptr;
  int64_t ranges = 0, length = 0;
  size_t shared_bytes = 0;
  switch (sum) {
    case Sum::kNone:
      kernel = sum_down_kernel<T, N, kParts, false>;
      ranges = cut_rows(kWriteTrips);
      plan.parts = 1;
      break;
    case Sum::kDown: {
      const int64_t all_trips = ceil_div(plan.height, trip_rows) * plan.classes * plan.strips;
      const int64_t affordable = all_trips / (tuning.mv_least_blocks * context.multiprocessors);
      kernel = sum_down_kernel<T, N, kParts, true>;
      ranges = cut_rows(smaller(larger(affordable, kLeastSumTrips), kMostSumTrips));
      plan.parts = ranges;
      length = plan.width;
      shared_bytes = kStripThreads * N * sizeof(Acc<T>);
      break;
    }
    case Sum::kAcross:
      kernel = sum_across_kernel<T, N, kParts>;
      ranges = cut_rows(kAcrossTrips);
      plan.parts = plan.strips;
      length = plan.height * kParts;
      break;
  }
  plan.sums = plan.parts == 1 ? result : context.scratch(plan.parts * length * sizeof(Acc<T>));
  launch(kernel, {ranges * plan.strips, kStripThreads, shared_bytes, plan.follows_sums}, context,
         plan);
  if (plan.parts > 1) finish_sums<T>(plan, length, result, context);
}

template <class T, int kParts>
void run_pass(const StripPlan& plan, Sum sum, void* result, Context& context) {
  constexpr int N = kPackSize<T>;
  const bool writes = plan.product != nullptr;
  const int phase = phase_of<N>(static_cast<const T*>(writes ? plan.product : plan.matrix));
  const bool ragged = phase != 0 || plan.width % N != 0 || (!writes && plan.pitch % N != 0);
  // Each class of rows needs sums of its own, which outweigh a matrix of few rows.
  const bool worth_packs =
      !ragged || (plan.width >= kLeastRaggedPacks * N && plan.height >= kWarp * N);
  if (worth_packs && (sum == Sum::kNone || plan.column_stride == 1)) {
    run_strips<T, N, kParts>(plan, sum, ragged, result, context);
  } else {
    run_strips<T, kParts, kParts>(plan, sum, false, result, context);
  }
}

struct Ones {
  uint16_t float16 = 0x3c00, bfloat16 = 0x3f80;
  float float32 = 1;
  double float64 = 1;
};
__device__ const Ones kOnes{};

// A vector of ones that reads a constant, because filling a tensor would cost a launch.
template <class T>
VectorOperand repeated_one() {
  void* address = nullptr;
  check(cudaGetSymbolAddress(&address, kOnes));
  const size_t offset = sizeof(T) == 8                ? offsetof(Ones, float64)
                        : sizeof(T) == 4              ? offsetof(Ones, float32)
                        : std::is_same_v<T, BFloat16> ? offsetof(Ones, bfloat16)
                                                      : offsetof(Ones, float16);
  return {static_cast<char*>(address) + offset, 0};
}

template <class T, int kParts>
void run_mv_grad(MatrixVectorView view, Context& context) {
  if (view.grad.data == nullptr) view.grad = repeated_one<T>();
  StripPlan plan{
      view.mat,           view.grad_mat, view.rows, view.columns * kParts, view.row_stride * kParts,
      view.column_stride, view.grad,     view.vec};
  // The outer product goes last. It does not read the sums, so it runs while they are finished.
  if (view.grad_vec != nullptr && view.column_major()) {
    const StripPlan columns{
        view.mat, nullptr, view.columns, view.rows * kParts, view.column_stride * kParts,
        1,        {},      view.grad};
    run_pass<T, kParts>(columns, Sum::kAcross, view.grad_vec, context);
  } else if (view.grad_vec != nullptr) {
    StripPlan rows = plan;
    rows.product = nullptr;
    run_pass<T, kParts>(rows, Sum::kDown, view.grad_vec, context);
  }
  plan.follows_sums = view.grad_vec != nullptr;
  if (view.grad_mat != nullptr) run_pass<T, kParts>(plan, Sum::kNone, nullptr, context);
}

}  // namespace

void run(const MatrixVectorView& view, Context& context) {
  with_dtype(view.type, [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof(T) > 2) {
      if (view.complex) return run_mv_grad<T, 2>(view, context);
    }
    run_mv_grad<T, 1>(view, context);
  });
}

}  // namespace gradops::cuda
