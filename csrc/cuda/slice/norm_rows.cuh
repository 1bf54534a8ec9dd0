// The slice engine for formulas with operands and sums by column. A team takes row after row, so
// each thread keeps its columns, and with them their weights and their sums.
#pragma once

#include "cuda/slice/norm_columns.cuh"

namespace gradops::cuda {

// Turns sums over a thread's columns into means over the row, in every thread of its team. The
// whole block must call it.
template <class A>
class RowMeans {
 public:
  __device__ __forceinline__ RowMeans(const NormPlan& plan, int team)
      : team_size_(plan.team_size), inverse_width_(A{1} / plan.view.width) {
    const int warps = team_size_ / kWarp,
              own = lane_index() & ((1 << (32 - __clz(max(warps, 1) - 1))) - 1);
    source_ = own < warps ? team * warps + own : -1;
  }

  template <int kCount>
  __device__ __forceinline__ void operator()(A (&sums)[kCount]) {
    struct alignas(4 * sizeof(A)) Sums {
      A of[kCount];
    };
    const auto add_lanes = [&](int distance) {
#pragma unroll
      for (A& sum : sums) sum = add_rounded(sum, __shfl_xor_sync(kFullWarp, sum, distance));
    };
    int left = team_size_;
    if (team_size_ > kWarp) {
#pragma unroll
      for (int distance = 1; distance < kWarp; distance *= 2) add_lanes(distance);
      // Successive calls take turns between two buffers, which spares a barrier after the reads.
      Sums* const by_warp = shared_memory<Sums>() + (side_ ^= kMostNormThreads / kWarp);
      Sums own;
#pragma unroll
      for (int i = 0; i < kCount; ++i) own.of[i] = sums[i];
      if (lane_index() == 0) by_warp[warp_index()] = own;
      __syncthreads();
      const Sums found = source_ >= 0 ? by_warp[source_] : Sums{};
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[i] = found.of[i];
      left = team_size_ / kWarp;
    }
#pragma unroll 1
    for (int distance = 1; distance < left; distance *= 2) add_lanes(distance);
#pragma unroll
    for (A& sum : sums) sum *= inverse_width_;
  }

 private:
  const int team_size_;
  const A inverse_width_;
  int source_, side_ = 0;
};

// A layer norm subtracts a row's first element from the row, so that a large mean rounds nothing
// away. The variance is then a difference of two means, which can lose log2(width) bits. Only
// bfloat16 has that many to spare, and only in a row that is held in registers. Other rows find the
// mean first.
template <class T, template <class, bool> class ColumnsOf, bool kCentres>
constexpr bool kFindsMeanFirst =
    kCentres && !(std::is_same_v<T, BFloat16> && ColumnsOf<T, false>::kHoldsRows);

template <class T, template <class, bool> class ColumnsOf, bool kCentres, bool kIsGradient>
__global__ void __launch_bounds__(kMostNormThreads,
                                  kIsGradient || sizeof(T) == 8 ||
                                          (sizeof(T) == 2 &&
                                           kFindsMeanFirst<T, ColumnsOf, kCentres>)
                                      ? 1
                                      : 2) norm_rows_kernel(const __grid_constant__ NormPlan plan) {
  using A = Acc<T>;
  using Columns = ColumnsOf<T, kIsGradient>;
  constexpr int N = Columns::N;
  enum Sum { kSquares, kProducts = kIsGradient, kPulled = kProducts + (kIsGradient && kCentres) };
  constexpr bool kCorrectsMean = kCentres && !kFindsMeanFirst<T, ColumnsOf, kCentres>;
  constexpr int kRest = kPulled + kCorrectsMean;

  const NormGradView& view = plan.view;
  const int teams = blockDim.x / plan.team_size, team = threadIdx.x / plan.team_size;
  const int64_t block_first = int64_t{blockIdx.x} * teams,
                first = smaller(block_first + team, view.rows - 1);
  int left = plan.rounds + (block_first + team < plan.longer_teams);
  const RowCursor<T> rows{static_cast<const T*>(view.x) + first * view.x_pitch,
                          static_cast<const T*>(view.grad) + first * view.grad_pitch, left};
  T* result = static_cast<T*>(view.result) + first * view.width;
  Columns columns(plan, threadIdx.x - team * plan.team_size, rows);
  RowMeans<A> to_means(plan, team);
  const A eps = view.eps;

#pragma unroll 1
  for (int round = plan.rounds + (block_first < plan.longer_teams); round > 0; --round) {
    [[maybe_unused]] A mean = columns.begin_row();
    const auto centred = [&](auto k, int i) {
      return kCentres ? columns.x(k, i) - mean : columns.x(k, i);
    };
    const auto add_up = [&](auto& sums, auto add_terms) {
      constexpr int kCount = sizeof(sums) / sizeof(A);
      columns.for_each([&](auto k) {
        A parts[kCount] = {};
#pragma unroll
        for (int i = 0; i < N; ++i) add_terms(parts, k, i);
#pragma unroll
        for (int i = 0; i < kCount; ++i) sums[i] += columns.has(k) ? parts[i] : 0;
      });
    };
    const auto write = [&](auto element) {
      columns.for_each([&](auto k) {
        A values[N];
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] = element(k, i);
        if (view.result != nullptr && columns.has(k))
          store_pack(pinned(result) + columns.column(k), Pack<T, N>::from(values));
      });
      result += plan.result_step;
    };

    if constexpr (kFindsMeanFirst<T, ColumnsOf, kCentres>) {
      A rest[1] = {};
      add_up(rest, [&](A* parts, auto k, int i) { parts[0] += centred(k, i); });
      to_means(rest);
      mean += rest[0];
    }
    A sums[kRest + 1] = {};
    add_up(sums, [&](A* parts, auto k, int i) {
      parts[kSquares] += centred(k, i) * centred(k, i);
      if constexpr (kCorrectsMean) parts[kRest] += centred(k, i);
      if constexpr (kIsGradient) {
        const A pulled = columns.grad(k, i) * columns.weight(k, i);
        parts[kProducts] += pulled * centred(k, i);
        if constexpr (kCentres) parts[kPulled] += pulled;
      }
    });
    columns.fetch_later_row();
    to_means(sums);
    if constexpr (kCorrectsMean) {
      mean += sums[kRest];
      sums[kSquares] -= sums[kRest] * sums[kRest];
      if constexpr (kIsGradient) sums[kProducts] -= sums[kRest] * sums[kPulled];
    }
    if (left-- <= 0) continue;
    if constexpr (kIsGradient) {
      const NormalisedRowGrad<Math<T>> normalised(sums[kSquares], eps, kCentres ? sums[kPulled] : 0,
                                                  sums[kProducts]);
      write([&](auto k, int i) {
        const A unit = normalised.unit(centred(k, i)), own = columns.grad(k, i);
        columns.add(0, k, i, own * unit);
        if constexpr (kCentres) columns.add(1, k, i, own);
        return normalised.gradient(own * columns.weight(k, i), unit);
      });
    } else {
      const NormalisedRow<Math<T>> normalised(sums[kSquares], eps);
      write([&](auto k, int i) {
        const A scaled = normalised.unit(centred(k, i)) * columns.weight(k, i);
        return kCentres ? scaled + columns.bias(k, i) : scaled;
      });
    }
  }
  if constexpr (kIsGradient) {
    let_next_kernel_start();
    columns.template write_sums<1 + kCentres>(team, teams);
  }
}

constexpr int kFinishedColumns = 32, kFinishThreads = 512;

// A block adds up what every block of the first kernel found for a few columns.
template <class T>
__global__ void __launch_bounds__(kFinishThreads)
    finish_columns_kernel(const __grid_constant__ NormPlan plan) {
  using A = Acc<T>;
  constexpr int kWalkers = kFinishThreads / kFinishedColumns;
  __shared__ A parts[kWalkers][kFinishedColumns];
  const NormGradView& view = plan.view;
  const int own = threadIdx.x % kFinishedColumns, walker = threadIdx.x / kFinishedColumns;
  const int64_t column = int64_t{blockIdx.x} * kFinishedColumns + own;
  const ColumnOperand& to = blockIdx.y == 0 ? view.weight_grad : view.bias_grad;
  const bool exists = column < view.width && to.data != nullptr;
  wait_for_previous_kernel();
  A sum = 0;
  constexpr int kAtOnce = 10;
  for (int64_t first = walker; exists && first < plan.blocks; first += kAtOnce * kWalkers) {
    A found[kAtOnce] = {};
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      const int64_t block = first + k * kWalkers;
      if (block < plan.blocks)
        found[k] = static_cast<const A*>(
            plan.sums)[(block * gridDim.y + blockIdx.y) * view.width + column];
    }
#pragma unroll
    for (const A each : found) sum += each;
  }
  parts[walker][own] = sum;
  __syncthreads();
  if (walker != 0 || !exists) return;
#pragma unroll
  for (int other = 1; other < kWalkers; ++other) sum += parts[other][own];
  to.wide ? narrow(sum, static_cast<A*>(to.data)[column])
          : narrow(sum, static_cast<T*>(to.data)[column]);
}

}  // namespace gradops::cuda
