// mv_grad. A block walks down a strip of columns: it writes the outer product and, in the same
// pass, sums the matrix times `grad`. A column-major matrix is summed along memory by a second
// kernel.
#include "cuda/team.cuh"

namespace gradops::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kPacks = 2;       // for each thread and row
constexpr int kRowsAtOnce = 2;  // in flight for each thread

// The arithmetic of one element, which is kParts numbers: two if it is complex.
template <class A, int kParts>
struct Element {
  A parts[kParts];

  template <class T>
  static __device__ __forceinline__ Element load(const VectorOperand& vector, int64_t i) {
    const T* address = static_cast<const T*>(vector.data) + i * vector.stride * kParts;
    Element element;
#pragma unroll
    for (int p = 0; p < kParts; ++p) element.parts[p] = widen(address[p]);
    return element;
  }

  // Part `p` of conj(x) * this, where x is the element that number `i` of `pack` belongs to.
  template <class Packed>
  __device__ __forceinline__ A times_conjugate(const Packed& pack, int i) const {
    if constexpr (kParts == 1) {
      return pack.get(i) * parts[0];
    } else {
      const A real = pack.get(i & ~1), imaginary = pack.get(i | 1);
      return i % 2 == 0 ? real * parts[0] + imaginary * parts[1]
                        : real * parts[1] - imaginary * parts[0];
    }
  }
};

// The matrix as it lies in memory. Offsets and `width` count numbers, not complex elements.
struct Plan {
  const void* matrix;  // null: only write the product
  void* product;       // null: only sum
  int64_t height, width, pitch, column_stride;
  VectorOperand down, across;  // one factor for each row, and for each column
  int lanes;                   // threads along a row
  // Rows `classes` apart are misaligned alike, so a block takes one class and its threads keep
  // their columns.
  int classes;
  unsigned strips;
  int64_t chunk_rows;
  int64_t parts;  // of each sum
  void* sums;     // [parts][length] in the accumulation type, or the result itself if `parts` is 1
};

// A thread's place in the plan, and its loads and stores there. N numbers move at a time.
template <class T, int N, int kParts>
struct Strip {
  const Plan& plan;
  Team team;  // down the rows
  unsigned strip, chunk;
  int64_t first_row, end_row, row_step;
  int64_t first_column;
  uint32_t inside_bits = 0;  // by pack and number

  __device__ __forceinline__ explicit Strip(const Plan& plan)
      : plan(plan),
        team(Team::of(kThreads / plan.lanes, plan.lanes)),
        strip(blockIdx.x % plan.strips),
        chunk(blockIdx.x / plan.strips) {
    const int64_t top = chunk / plan.classes * plan.chunk_rows, row_class = chunk % plan.classes;
    first_row = top + row_class + team.rank * plan.classes;
    end_row = smaller(top + plan.chunk_rows, plan.height);
    row_step = team.size * plan.classes;
    const T* row = plan.product != nullptr
                       ? static_cast<const T*>(plan.product) + row_class * plan.width
                       : static_cast<const T*>(plan.matrix) + row_class * plan.pitch;
    first_column = (int64_t{strip} * kPacks * plan.lanes + team.leader) * N - phase_of<N>(row);
#pragma unroll
    for (int at = 0; at < kPacks * N; ++at) {
      const uint64_t index = column(at / N) + at % N;
      inside_bits |= uint32_t{index < static_cast<uint64_t>(plan.width)} << at;
    }
  }

  __device__ __forceinline__ int64_t column(int k) const {
    return first_column + k * plan.lanes * N;
  }
  __device__ __forceinline__ bool inside(int k, int i) const {
    return inside_bits >> (k * N + i) & 1;
  }
  __device__ __forceinline__ bool whole(int k) const {
    return (~inside_bits >> (k * N) & ((1U << N) - 1)) == 0;
  }

  // Numbers outside the row read as 0.
  __device__ __forceinline__ Pack<T, N> load(const T* row, int64_t stride, int k,
                                             bool aligned) const {
    if (aligned && whole(k)) return load_pack<N>(row + column(k) * stride);
    const T* first = row + column(k) * stride;
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      pack.set(i, inside(k, i) ? first[(i - i % kParts) * stride + i % kParts] : T{});
    }
    return pack;
  }

  __device__ __forceinline__ Pack<T, N> load_across(int k) const {
    const T* vector = static_cast<const T*>(plan.across.data);
    const bool aligned = plan.across.stride == 1 && phase_of<N>(vector + column(k)) == 0;
    return load(vector, plan.across.stride, k, aligned);
  }

  __device__ __forceinline__ void load_rows(int64_t row,
                                            Pack<T, N> (&packs)[kRowsAtOnce][kPacks]) const {
#pragma unroll
    for (int r = 0; r < kRowsAtOnce; ++r, row += row_step) {
      if (row >= end_row) continue;
#pragma unroll
      for (int k = 0; k < kPacks; ++k) {
        packs[r][k] = load(static_cast<const T*>(plan.matrix) + row * plan.pitch,
                           N == kParts ? plan.column_stride : 1, k, true);
      }
    }
  }

  __device__ __forceinline__ void store_product(int64_t row, int k,
                                                const Acc<T> (&values)[N]) const {
    T* address = static_cast<T*>(plan.product) + row * plan.width + column(k);
    if (whole(k)) return store_pack(address, Pack<T, N>::from(values));
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (inside(k, i)) narrow(values[i], address[i]);
    }
  }

  __device__ __forceinline__ void store_sum(int64_t part, int64_t length, int64_t at,
                                            Acc<T> sum) const {
    if (plan.parts == 1) {
      narrow(sum, static_cast<T*>(plan.sums)[at]);
    } else {
      static_cast<Acc<T>*>(plan.sums)[part * length + at] = sum;
    }
  }
};

template <class A>
__device__ __forceinline__ A plus(A a, A b) {
  return add_rounded(a, b);
}

template <class T, int N, int kParts, bool kSums>
__global__ void __launch_bounds__(kThreads, N == 8 ? 3 : 4)
    sum_down_kernel(const __grid_constant__ Plan plan) {
  using A = Acc<T>;
  Strip<T, N, kParts> strip(plan);
  Pack<T, N> across[kPacks];
  if (plan.product != nullptr) {
#pragma unroll
    for (int k = 0; k < kPacks; ++k) across[k] = strip.load_across(k);
  }
  A sums[kPacks][N] = {};
  for (int64_t row = strip.first_row; row < strip.end_row; row += kRowsAtOnce * strip.row_step) {
    forget(strip.inside_bits);
    Pack<T, N> packs[kRowsAtOnce][kPacks];
    if constexpr (kSums) strip.load_rows(row, packs);
    Element<A, kParts> down[kRowsAtOnce];
#pragma unroll
    for (int r = 0; r < kRowsAtOnce; ++r) {
      down[r] = Element<A, kParts>::template load<T>(
          plan.down, smaller(row + r * strip.row_step, plan.height - 1));
    }
#pragma unroll
    for (int r = 0; r < kRowsAtOnce; ++r) {
      if (row + r * strip.row_step >= strip.end_row) continue;
#pragma unroll
      for (int k = 0; k < kPacks; ++k) {
        if (plan.product != nullptr) {
          A values[N];
          across[k].repack();
#pragma unroll
          for (int i = 0; i < N; ++i) values[i] = down[r].times_conjugate(across[k], i);
          strip.store_product(row + r * strip.row_step, k, values);
        }
        if constexpr (kSums) {
#pragma unroll
          for (int i = 0; i < N; ++i) sums[k][i] += down[r].times_conjugate(packs[r][k], i);
        }
      }
    }
  }
  if constexpr (kSums) {
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      team_reduce(sums[k], strip.team, shared_memory<A>(), [](A a, A b) { return plus(a, b); });
#pragma unroll
      for (int i = 0; i < N; ++i) {
        // Every member has the sums, so they share the stores.
        if (strip.team.rank == i && strip.inside(k, i)) {
          strip.store_sum(strip.chunk, plan.width, strip.column(k) + i, sums[k][i]);
        }
      }
    }
  }
}

template <class T, int N, int kParts>
__global__ void __launch_bounds__(kThreads, N == 8 ? 3 : 4)
    sum_across_kernel(const __grid_constant__ Plan plan) {
  using A = Acc<T>;
  const Strip<T, N, kParts> strip(plan);
  const Team along_row = Team::of(plan.lanes, 1);
  Element<A, kParts> across[kPacks][N / kParts];
#pragma unroll
  for (int k = 0; k < kPacks; ++k) {
    const Pack<T, N> pack = strip.load_across(k);
#pragma unroll
    for (int i = 0; i < N; ++i) across[k][i / kParts].parts[i % kParts] = pack.get(i);
  }
  // Every lane of a warp makes the same number of trips, for the shuffles' sake.
  const int64_t lag = strip.team.rank * plan.classes;
  for (int64_t row = strip.first_row; row - lag < strip.end_row;
       row += kRowsAtOnce * strip.row_step) {
    Pack<T, N> packs[kRowsAtOnce][kPacks] = {};
    strip.load_rows(row, packs);
    A sums[kRowsAtOnce * kParts] = {};
#pragma unroll
    for (int r = 0; r < kRowsAtOnce; ++r) {
#pragma unroll
      for (int k = 0; k < kPacks; ++k) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
          sums[r * kParts + i % kParts] += across[k][i / kParts].times_conjugate(packs[r][k], i);
        }
      }
    }
    team_reduce(sums, along_row, shared_memory<A>(), [](A a, A b) { return plus(a, b); });
#pragma unroll
    for (int i = 0; i < kRowsAtOnce * kParts; ++i) {
      const int64_t at = row + i / kParts * strip.row_step;
      if (along_row.rank == 0 && at < strip.end_row) {
        strip.store_sum(strip.strip, plan.height * kParts, at * kParts + i % kParts, sums[i]);
      }
    }
  }
}

constexpr int kFinishThreads = 1024;

struct FinishPlan {
  const void* sums;
  void* result;
  int64_t parts, length;
  int lanes;
};

template <class T>
__global__ void __launch_bounds__(kFinishThreads) finish_sums_kernel(const FinishPlan plan) {
  using A = Acc<T>;
  const Team team = Team::of(kFinishThreads / plan.lanes, plan.lanes);
  const int64_t at = int64_t{blockIdx.x} * plan.lanes + team.leader;
  A sum[1] = {};
  if (at < plan.length) {
#pragma unroll 8
    for (int64_t part = team.rank; part < plan.parts; part += team.size) {
      sum[0] += static_cast<const A*>(plan.sums)[part * plan.length + at];
    }
  }
  team_reduce(sum, team, shared_memory<A>(), [](A a, A b) { return plus(a, b); });
  if (team.rank == 0 && at < plan.length) narrow(sum[0], static_cast<T*>(plan.result)[at]);
}

template <class T>
void finish_sums(const Plan& plan, int64_t length, void* result, Context& context) {
  // Few lanes where the sums are few and long, so that there are still enough blocks.
  const int64_t for_blocks = power_of_two_below(length / context.multiprocessors);
  const int64_t for_parts = kFinishThreads / power_of_two_above(ceil_div(plan.parts, 8));
  const int lanes =
      smaller(larger(larger(smaller(for_blocks, kWarp), for_parts), 1), kFinishThreads);
  launch(finish_sums_kernel<T>,
         {ceil_div(length, lanes), kFinishThreads, kFinishThreads * sizeof(Acc<T>)}, context,
         FinishPlan{plan.sums, result, plan.parts, length, lanes});
}

enum class Sum : uint8_t { kNone, kDown, kAcross };

template <class T, int N, int kParts>
void run_strips(Plan plan, Sum sum, bool ragged, void* result, Context& context) {
  const int64_t pitch = plan.product != nullptr ? plan.width : plan.pitch;
  plan.classes = 1;
  while (pitch * plan.classes % N != 0) plan.classes *= 2;
  const int64_t packs = ceil_div(plan.width + (ragged ? N - kParts : 0), N);
  plan.lanes = smaller(power_of_two_above(ceil_div(packs, kPacks)), kWarp);
  plan.strips = ceil_div(packs, plan.lanes * kPacks);

  // Long chunks mean few partial sums; short ones keep every multiprocessor busy to the end.
  const int64_t rows_at_once = int64_t{kThreads} / plan.lanes * plan.classes * kRowsAtOnce;
  const int64_t wanted_chunks = ceil_div(
      tuning.mv_blocks_per_multiprocessor * context.multiprocessors, plan.strips * plan.classes);
  const int64_t most_trips =
      (sum == Sum::kDown ? tuning.mv_rows_per_thread : tuning.mv_write_rows_per_thread) /
      kRowsAtOnce;
  const int64_t trips =
      smaller(larger(plan.height / (wanted_chunks * rows_at_once), 2), most_trips);
  plan.chunk_rows = trips * rows_at_once;
  const int64_t chunks = ceil_div(plan.height, plan.chunk_rows) * plan.classes;

  const int64_t length = sum == Sum::kDown ? plan.width : plan.height * kParts;
  plan.parts = sum == Sum::kNone ? 1 : sum == Sum::kDown ? chunks : plan.strips;
  plan.sums = plan.parts == 1 ? result : context.scratch(plan.parts * length * sizeof(Acc<T>));
  launch(sum == Sum::kAcross ? sum_across_kernel<T, N, kParts>
         : sum == Sum::kDown ? sum_down_kernel<T, N, kParts, true>
                             : sum_down_kernel<T, N, kParts, false>,
         {chunks * plan.strips, kThreads, sum == Sum::kDown ? kThreads * N * sizeof(Acc<T>) : 0},
         context, plan);
  if (plan.parts > 1) finish_sums<T>(plan, length, result, context);
}

template <class T, int kParts>
void run_pass(const Plan& plan, Sum sum, void* result, Context& context) {
  constexpr int N = kPackSize<T>;
  const bool writes = plan.product != nullptr;
  const int phase = phase_of<N>(static_cast<const T*>(writes ? plan.product : plan.matrix));
  const bool ragged = phase != 0 || plan.width % N != 0 || (!writes && plan.pitch % N != 0);
  // Each class of rows needs sums of its own, which outweigh a matrix of few rows.
  const bool worth_packs =
      !ragged || (plan.width >= tuning.mv_least_ragged_packs * N && plan.height >= kWarp * N);
  if (worth_packs && (sum == Sum::kNone || plan.column_stride == 1)) {
    run_strips<T, N, kParts>(plan, sum, ragged, result, context);
  } else {
    run_strips<T, kParts, kParts>(plan, sum, false, result, context);
  }
}

template <class T, int kParts>
void run_mv_grad(const MatrixVectorView& view, Context& context) {
  constexpr int N = kPackSize<T>;
  Plan plan{
      view.mat,           view.grad_mat, view.rows, view.columns * kParts, view.row_stride * kParts,
      view.column_stride, view.grad,     view.vec};
  const bool lined_up = view.column_stride == 1 && (plan.pitch - plan.width) % N == 0 &&
                        phase_of<N>(static_cast<const T*>(view.mat)) ==
                            phase_of<N>(static_cast<const T*>(view.grad_mat));
  if (view.grad_mat != nullptr && (view.grad_vec == nullptr || !lined_up)) {
    run_pass<T, kParts>(plan, Sum::kNone, nullptr, context);
    plan.product = nullptr;
  }
  if (view.grad_vec == nullptr) return;
  if (view.column_major()) {
    plan = {view.mat, nullptr, view.columns, view.rows * kParts, view.column_stride * kParts,
            1,        {},      view.grad};
  }
  run_pass<T, kParts>(plan, view.column_major() ? Sum::kAcross : Sum::kDown, view.grad_vec,
                      context);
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
